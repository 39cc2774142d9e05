/* Runs one kernel on standard input: NAME SOURCE_TYPE ROWS COLUMNS INPUT_BYTES OUTPUT_BYTES. Importances may follow. */
#include <dlfcn.h>
#include <stdio.h>
#include <stdlib.h>

int main(int count, char **words) {
    size_t rows = atol(words[3]), columns = atol(words[4]), in_bytes = atol(words[5]), out_bytes = atol(words[6]);
    void *kernel = dlsym(dlopen(NULL, RTLD_NOW), words[1]), *in = malloc(in_bytes), *out = malloc(out_bytes);
    float *importance = malloc(4 * columns);
    if (count != 7 || !kernel || fread(in, 1, in_bytes, stdin) != in_bytes) return 1;
    if (fread(importance, 4, columns, stdin) != columns) importance = NULL;
    if (words[1][0] == 'q') ((void (*)(void *, void *, size_t))kernel)(in, out, rows * columns / 32);
    else ((void (*)(void *, int, void *, size_t, size_t, float *))kernel)(in, atoi(words[2]), out, rows, columns, importance);
    return fwrite(out, 1, out_bytes, stdout) != out_bytes;
}
