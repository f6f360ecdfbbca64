/* Continues a prompt with GPT-2, from the library that gpt2_library.py compiles.
 *
 *     gpt2 COUNT TOKEN...
 *
 * prints the given tokens and then the likeliest next one, COUNT times.
 */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "next_token.h"

int main(int argc, char **argv) {
    int64_t length = argc - 2, count = argc > 2 ? atoll(argv[1]) : -1;
    int64_t *tokens = count < 0 ? NULL : calloc((size_t)(length + count), sizeof *tokens);
    if (!tokens) {
        fprintf(stderr, "usage: %s COUNT TOKEN...\n", argv[0]);
        return 2;
    }
    for (int64_t n = 0; n < length; n++) tokens[n] = atoll(argv[n + 2]);

    /* The same code serves every length. */
    for (; count > 0; count--, length++) {
        int status = next_token(tokens, &tokens[length], length);
        if (status) {
            fprintf(stderr, "%s\n", next_token_error(status));
            return 1;
        }
    }
    for (int64_t n = 0; n < length; n++) printf("%" PRId64 "%c", tokens[n], n + 1 < length ? ' ' : '\n');
    free(tokens);
    return 0;
}
