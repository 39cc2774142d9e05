// The sums over which row_errors.py compares rows with their lossless values, in one pass.

#include <math.h>
#include <stddef.h>

enum { GROUP = 32, LANES = 8 };

// `width` is a multiple of GROUP. Each group gets its mean squared difference and its largest expected value. Each row
// gets three dot products: of the two rows, of the expected row with itself, and of the actual row with itself.
void row_sums(const float * actual, const float * expected, size_t rows, size_t width, float * squares, float * largest, float * dots) {
    for (size_t row = 0; row < rows; row++) {
        float xy[LANES] = {0}, xx[LANES] = {0}, yy[LANES] = {0};
        for (size_t group = 0; group < width / GROUP; group++, actual += GROUP, expected += GROUP) {
            float square[LANES] = {0}, most[LANES] = {0};
            for (int start = 0; start < GROUP; start += LANES) {
#pragma GCC unroll 1  // so that this loop is the one that becomes a vector
                for (int i = 0; i < LANES; i++) {
                    const float x = expected[start + i], y = actual[start + i];
                    square[i] += (x - y) * (x - y);
                    most[i] = fabsf(x) > most[i] ? fabsf(x) : most[i];
                    xy[i] += x * y, xx[i] += x * x, yy[i] += y * y;
                }
            }
            float sum = 0, top = 0;
            for (int i = 0; i < LANES; i++) {
                sum += square[i];
                top = most[i] > top ? most[i] : top;
            }
            *squares++ = sum / GROUP, *largest++ = top;
        }
        for (int i = 0; i < LANES; i++) {
            dots[row] += xy[i], dots[rows + row] += xx[i], dots[2 * rows + row] += yy[i];
        }
    }
}
