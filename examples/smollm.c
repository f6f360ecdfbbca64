/* Answers a question, from the library that smollm_library.py compiles. That also defines the sizes in capitals.
 *
 *     smollm QUESTION [TOKENS [TEMPERATURE]]
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

#include "llm.h"

static float cache[CACHE], logits[VOCABULARY];
static int64_t prompt[CONTEXT];

static void check(int status) {
    if (status) fprintf(stderr, "%s\n", llm_error(status)), exit(1);
}

static double seconds(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec + 1e-9 * now.tv_nsec;
}

int main(int argc, char **argv) {
    if (argc < 2) return fprintf(stderr, "usage: %s QUESTION [TOKENS [TEMPERATURE]]\n", argv[0]), 2;
    int64_t most = argc > 2 ? atoll(argv[2]) : 128, count = 0, position, token, length;
    double temperature = argc > 3 ? atof(argv[3]) : 0.7;
    srand48(time(NULL));

    check(llm_ask((const uint8_t *)argv[1], prompt, CONTEXT, &position, strlen(argv[1])));
    check(llm_prefill(prompt, cache, logits, position));
    double start = seconds();
    for (; count < most && position < CONTEXT; count++, position++) {
        uint8_t text[256];
        check(llm_sample(logits, temperature, 0.9, drand48(), &token));
        if (token == STOP) break;
        check(llm_spell(token, text, sizeof text, &length));
        fwrite(text, 1, length, stdout);
        fflush(stdout);
        check(llm_decode(token, position, cache, logits));
    }
    fprintf(stderr, "\n\n%d tokens, at %.1f a second\n", (int)count, count / (seconds() - start));
    return 0;
}
