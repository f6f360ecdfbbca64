/* Runs a GPU kernel that was compiled for the host. Blocks run one after another, and a block's threads take turns
 * from barrier to barrier. Each access is checked against the allocations, and for races with other threads. */
#undef _FORTIFY_SOURCE /* which forbids jumps between stacks */
#include <setjmp.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

enum { MOST_THREADS = 256, STACK = 1 << 16, MOST_RANGES = 256, OWN_BYTES = 1 << 16, GAP = 64, CELLS = 1 << 22 };
enum { READ, WRITE, ATOMIC, ENDED = -1, SEVERAL = -1 };

typedef struct { char *start, *end; } Range;
typedef struct { int count; Range ranges[MOST_RANGES]; _Alignas(16) char bytes[OWN_BYTES]; } Heap;
typedef struct { int block, thread, phase; } Visit; /* a phase lasts from one barrier to the next */
typedef struct { char *address; int launch, is_read, is_written; Visit read, written; } Cell;

static void (*kernel)(void **);
static void **arguments;
static Range *allocations;
static int allocation_count, launch, blocks, block, thread, phase, is_fibers, cells_used;
static int stopped_at[MOST_THREADS]; /* a barrier's number, or ENDED */
static jmp_buf scheduler, abandon, fibers[MOST_THREADS];
static Heap shared, stacks[MOST_THREADS];
static Cell cells[CELLS];
static char fault[200];

static void fail(const char *what, const void *address) {
    snprintf(fault, sizeof fault, "%s at %p, in thread %d of block %d", what, address, thread, block);
    _longjmp(abandon, 1);
}

int sim_tid(void) { return thread; }
int sim_ctaid(void) { return block; }
int sim_nctaid(void) { return blocks; }

/* Array number `n` of a kernel, which starts out as NaNs. Every thread declares its arrays in the same order. */
static char *declare(Heap *heap, int n, int64_t size) {
    if (n == heap->count) {
        char *start = n ? heap->ranges[n - 1].end + GAP : heap->bytes;
        start += -(intptr_t)start & 15;
        if (n == MOST_RANGES || start + size > heap->bytes + OWN_BYTES) fail("too much local memory", start);
        heap->ranges[heap->count++] = (Range){memset(start, 0xFF, size), start + size};
    }
    return heap->ranges[n].start;
}
char *sim_shared(int n, int64_t size) { return declare(&shared, n, size); }
char *sim_private(int n, int64_t size) { return declare(&stacks[thread], n, size); }

static int lies_in(const Range *ranges, int count, const char *address, int size) {
    for (int n = 0; n < count; n++)
        if (ranges[n].start <= address && address + size <= ranges[n].end) return 1;
    return 0;
}

static Cell *cell_of(char *address) {
    for (uint64_t n = (uintptr_t)address / 4;; n += 1000003) {
        Cell *cell = &cells[n % CELLS];
        if (cell->launch != launch) {
            if (++cells_used > CELLS / 4 * 3) fail("too many elements to watch", address);
            *cell = (Cell){address, launch};
        }
        if (cell->address == address) return cell;
    }
}

static int is_unordered(Visit earlier, int is_shared) {
    return earlier.block != block ? !is_shared : earlier.phase == phase && earlier.thread != thread;
}

void sim_aligned(char *address, int alignment) {
    if ((uintptr_t)address % alignment) fail("an unaligned access", address);
}

/* Before an access. For a write, returns the bytes that were there. */
uint64_t sim_access(char *address, int size, int kind) {
    uint64_t old = 0;
    sim_aligned(address, size);
    if (lies_in(stacks[thread].ranges, stacks[thread].count, address, size)) return 0;
    int is_shared = lies_in(shared.ranges, shared.count, address, size);
    if (!is_shared && !lies_in(allocations, allocation_count, address, size)) fail("an access out of bounds", address);
    if (kind == READ) {
        Cell *cell = cell_of(address);
        if (cell->is_written && is_unordered(cell->written, is_shared)) fail("a read that races with a write", address);
        Visit now = {block, thread, phase};
        if (cell->is_read && is_unordered(cell->read, is_shared))
            now.thread = SEVERAL, now.block = cell->read.block == block ? block : SEVERAL;
        cell->read = now, cell->is_read = 1;
    }
    memcpy(&old, address, size);
    return old;
}

/* After a write. Threads may write the same value to one element. */
void sim_stored(char *address, int size, uint64_t old) {
    if (lies_in(stacks[thread].ranges, stacks[thread].count, address, size)) return;
    int is_shared = lies_in(shared.ranges, shared.count, address, size);
    Cell *cell = cell_of(address);
    if (cell->is_read && is_unordered(cell->read, is_shared)) fail("a write that races with a read", address);
    if (cell->is_written && is_unordered(cell->written, is_shared) && memcmp(&old, address, size))
        fail("two writes that race", address);
    cell->written = (Visit){block, thread, phase}, cell->is_written = 1;
}

static void yield(int state) {
    stopped_at[thread] = state;
    if (!_setjmp(fibers[thread])) _longjmp(scheduler, 1);
}
void sim_barrier(int number) { yield(number); }

static void fiber(void) {
    for (;;) {
        yield(ENDED);
        kernel(arguments);
    }
}

static void make_fibers(void) {
    static ucontext_t context;
    static char memory[MOST_THREADS][STACK];
    for (thread = 0; thread < MOST_THREADS; thread++) {
        getcontext(&context);
        context.uc_stack.ss_sp = memory[thread], context.uc_stack.ss_size = STACK;
        makecontext(&context, fiber, 0);
        if (!_setjmp(scheduler)) setcontext(&context);
    }
    is_fibers = 1;
}

static void run_block(int threads) {
    shared.count = 0;
    for (int n = 0; n < threads; n++) stacks[n].count = 0;
    do {
        for (thread = 0; thread < threads; thread++)
            if (!_setjmp(scheduler)) _longjmp(fibers[thread], 1);
        for (thread = 0; thread < threads; thread++)
            if (stopped_at[thread] != stopped_at[0]) fail("threads that wait at different barriers", 0);
        phase++;
    } while (stopped_at[0] != ENDED);
}

/* Returns what went wrong, or null. */
const char *sim_launch(void (*entry)(void **), void **given, int grid, int threads, Range *live, int live_count) {
    kernel = entry, arguments = given, blocks = grid, allocations = live, allocation_count = live_count;
    launch++, cells_used = 0;
    if (_setjmp(abandon)) return is_fibers = 0, fault;
    if (!is_fibers) make_fibers();
    for (block = blocks - 1; block >= 0; block--) run_block(threads);
    return 0;
}
