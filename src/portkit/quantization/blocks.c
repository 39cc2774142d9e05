/* ggml's quantized types, byte for byte, from bf16, f16 or f32. Compile with -ffp-contract=off. */
#include "search.h"

enum { SMALL = 32, SUPER = 256, MOST_WORDS = 53 };
enum { F32 = 0, F16 = 1, BF16 = 30 }; /* ggml's numbers */

/* One block in each lane. */
typedef struct {
    floats x[SUPER], importance[SUPER];
    floats row_variance; /* the small types weigh a value against its whole row */
    ints levels[SUPER];
    words out[MOST_WORDS];
    int guided;
} Tile;

static const Steps GUIDED = {-0.9f, 0.05f, 36, 0, 1};

INLINE void put(Tile *t, int byte, int bit, ints value) { t->out[byte / 4] |= (words)value << (byte % 4 * 8 + bit); }

/* `width` bits of each level, from the bit `from` up. They fill a run of bytes from its lowest bits to its highest. */
INLINE void put_levels(Tile *t, int byte, int count, int run, int from, int width) {
    int each = 8 / width;
    EACH(group, count / run / each) EACH(word, run / 2) {
        const ints *levels = t->levels + group * run * each + 2 * word;
        ints pair = all_ints(0);
        _Pragma("GCC unroll 8") EACH(k, each) EACH(side, 2) {
            pair |= (levels[k * run + side] >> from & ((1 << width) - 1)) << (8 * side + k * width);
        }
        put(t, byte + group * run + 2 * word, 0, pair);
    }
}

INLINE void weigh(const Tile *t, int first, int n, floats variance, floats *w) {
    EACH(i, n) w[i] = t->importance[first + i] * root(variance + t->x[first + i] * t->x[first + i]);
}

/* Under the scales as they are stored. Where one is zero, the search's levels stay. */
INLINE void settle(Tile *t, int first, int n, floats step, const floats *shift, int low, int high) {
    for (int i = first; i < first + n; i++) {
        floats found = level((shift ? t->x[i] + *shift : t->x[i]) / step, low, high, 0);
        t->levels[i] = pick_ints(step != 0, to_ints(found) - low, t->levels[i]);
    }
}

/* The first step of Q2_K, Q4_K and Q5_K: a scale and a shift for each sub-block, as bytes under two halves. */
typedef struct { ints scale, shift, scales[16], shifts[16]; } Nested;

INLINE Nested nest(Tile *t, int n, int top, int most, Steps steps) {
    floats scales[16], shifts[16], weights[16], w[RUNS * MOST], variance = t->guided ? squares(SUPER, t->x) : all(0);
    Nested found;
    for (int j = 0; j < SUPER / n; j += RUNS) {
        const floats *x = t->x + j * n;
        Line lines[RUNS];
        if (t->guided) {
            weigh(t, j * n, RUNS * n, (n == 16 ? variance : 2 * variance) / (float)SUPER, w);
            EACH(r, RUNS) weights[j + r] = total(n, w + r * n);
            search_affine(RUNS, n, top, GUIDED, x, w, t->levels + j * n, lines);
        } else {
            EACH(r, RUNS) {
                floats typical = n == 16 ? all(0) : root(squares(n, x + r * n) / (float)n);
                EACH(i, n) w[r * n + i] = typical + magnitude(x[r * n + i]);
            }
            search_affine(RUNS, n, top, steps, x, w, t->levels + j * n, lines);
        }
        EACH(r, RUNS) scales[j + r] = lines[r].scale, shifts[j + r] = -lines[r].base;
    }
    EACH(side, 2) {
        const floats *values = side ? shifts : scales;
        ints *bytes = side ? found.shifts : found.scales;
        floats peak = largest(SUPER / n, values), unit = peak / (float)most;
        if (t->guided) {
            unit = search_unsigned(SUPER / n, most, values, weights, bytes);
        } else {
            EACH(j, SUPER / n) bytes[j] = (peak > 0) & nearest((float)most / peak * values[j]) & 255;
        }
        *(side ? &found.shift : &found.scale) = to_half(unit);
    }
    return found;
}

INLINE void settle_nested(Tile *t, const Nested *found, int j, int n, int top, ints scale, ints shift) {
    floats shifted = from_half(found->shift) * to_floats(shift);
    settle(t, j * n, n, from_half(found->scale) * to_floats(scale), &shifted, 0, top);
}

static void q2_k(Tile *t) {
    Nested found = nest(t, 16, 3, 15, (Steps){-0.5f, 0.1f, 15, 1, 0});
    EACH(j, 16) {
        ints both = (found.scales[j] | found.shifts[j] << 4) & 255;
        put(t, j, 0, both);
        settle_nested(t, &found, j, 16, 3, both & 15, both >> 4);
    }
    put_levels(t, 16, SUPER, 32, 0, 2);
    put(t, 80, 0, found.scale);
    put(t, 82, 0, found.shift);
}

INLINE void q4_k_or_q5_k(Tile *t, int bits, Steps steps) {
    Nested found = nest(t, 32, (1 << bits) - 1, 63, steps);
    put(t, 0, 0, found.scale);
    put(t, 2, 0, found.shift);
    EACH(side, 2) {
        ints *own = side ? found.shifts : found.scales;
        EACH(j, 8) own[j] = t->guided && bits == 4 ? own[j] : at_most(own[j], 63);
        EACH(j, 4) { /* the last four lend their top bits to the bytes of the first four */
            ints shared = (own[j] | own[j + 4] >> 4 << 6) & 255;
            put(t, 4 + 4 * side + j, 0, shared);
            put(t, 12 + j, 4 * side, own[j + 4] & 15);
            own[j] = shared & 63;
            own[j + 4] = (own[j + 4] & 15) | shared >> 6 << 4;
        }
    }
    EACH(j, 8) settle_nested(t, &found, j, 32, (1 << bits) - 1, found.scales[j], found.shifts[j]);
    if (bits == 5) put_levels(t, 16, SUPER, 32, 4, 1);
    put_levels(t, bits == 5 ? 48 : 16, SUPER, 32, 0, 4);
}

static void q4_k(Tile *t) { q4_k_or_q5_k(t, 4, (Steps){-1.0f, 0.1f, 20, 0, 0}); }
static void q5_k(Tile *t) { q4_k_or_q5_k(t, 5, (Steps){-0.5f, 0.1f, 15, 0, 0}); }

static void q3_k(Tile *t) {
    floats scales[16], unit;
    ints stored[16];
    if (t->guided) {
        floats w[16], weights[16], variance = 2 * squares(SUPER, t->x) / (float)SUPER;
        EACH(j, 16) {
            weigh(t, 16 * j, 16, variance, w);
            weights[j] = total(16, w);
            scales[j] = search_symmetric(16, 4, t->x + 16 * j, w, t->levels + 16 * j, 1);
        }
        unit = search_symmetric(16, 32, scales, weights, stored, 0);
    } else {
        EACH(j, 16) scales[j] = search_by_descent(t->x + 16 * j, t->levels + 16 * j);
        floats peak = extreme(16, scales), per_unit = -32 / peak;
        EACH(j, 16) stored[j] = (peak != 0) & (between(signed_byte(nearest(per_unit * scales[j])), -32, 31) + 32);
        unit = pick(peak != 0, 1 / per_unit, all(0));
    }
    ints half = to_half(unit);
    EACH(j, 16) {
        put(t, 96 + j % 8, j / 8 * 4, stored[j] & 15);
        put(t, 104 + j % 4, j / 4 * 2, stored[j] >> 4);
        settle(t, 16 * j, 16, from_half(half) * to_floats(stored[j] - 32), NULL, -4, 3);
    }
    put_levels(t, 0, SUPER, 32, 2, 1);
    put_levels(t, 32, SUPER, 32, 0, 2);
    put(t, 108, 0, half);
}

static void q6_k(Tile *t) {
    floats scales[16], w[16];
    EACH(j, 16) {
        EACH(i, 16) w[i] = t->guided ? t->importance[16 * j + i] : t->x[16 * j + i] * t->x[16 * j + i];
        scales[j] = search_symmetric(16, 32, t->x + 16 * j, w, t->levels + 16 * j, 1);
    }
    floats peak = extreme(16, scales), per_unit = -128 / peak;
    ints half = to_half(1 / per_unit);
    EACH(j, 16) {
        ints stored = signed_byte(at_most(nearest(per_unit * scales[j]), 127));
        put(t, 192 + j, 0, stored & 255);
        settle(t, 16 * j, 16, from_half(half) * to_floats(stored), NULL, -32, 31);
    }
    put_levels(t, 0, SUPER, 64, 0, 4);
    put_levels(t, 128, SUPER, 32, 4, 2);
    put(t, 208, 0, half);
    EACH(i, MOST_WORDS) t->out[i] &= ~(words)(magnitude(peak) < NEGLIGIBLE);
}

INLINE void search_curves(const Tile *t, int n, floats *scales) {
    floats w[32], variance = t->guided ? squares(n, t->x) * (2.0f / n) : all(0);
    EACH(j, n / 32) {
        const floats *x = t->x + 32 * j;
        if (t->guided) weigh(t, 32 * j, 32, variance, w);
        else EACH(i, 32) w[i] = x[i] * x[i];
        scales[j] = search_curve(x, w);
    }
}

INLINE void settle_on_curve(Tile *t, int first, floats step) {
    floats per_unit = inverse(step);
    EACH(i, 32) t->levels[first + i] = curve_index(per_unit * t->x[first + i]);
}

static void iq4_xs(Tile *t) {
    floats scales[8];
    search_curves(t, SUPER, scales);
    floats unit = -extreme(8, scales) / 32;
    put(t, 0, 0, to_half(unit));
    EACH(j, 8) {
        ints stored = between(nearest(inverse(unit) * scales[j]), -32, 31);
        put(t, 2, 2 * j, (stored + 32) >> 4);
        put(t, 4, 4 * j, (stored + 32) & 15);
        settle_on_curve(t, 32 * j, unit * to_floats(stored));
    }
    put_levels(t, 8, SUPER, 16, 0, 4);
}

static void iq4_nl(Tile *t) {
    floats scale;
    search_curves(t, SMALL, &scale);
    put(t, 0, 0, to_half(scale));
    settle_on_curve(t, 0, scale);
    put_levels(t, 2, SMALL, 16, 0, 4);
}

INLINE void put_small(Tile *t, int byte, int bits) {
    if (bits == 5) EACH(i, SMALL) put(t, byte + i / 8, i % 8, t->levels[i] >> 4 & 1);
    put_levels(t, byte + (bits == 5 ? 4 : 0), SMALL, 16, 0, 4);
}

INLINE void small_symmetric(Tile *t, int bits) {
    int half = 1 << (bits - 1);
    floats scale, w[SMALL];
    if (t->guided) {
        weigh(t, 0, SMALL, t->row_variance, w);
        scale = search_symmetric(SMALL, half, t->x, w, t->levels, 1);
    } else {
        floats per_unit = inverse(scale = extreme(SMALL, t->x) / (float)-half);
        EACH(i, SMALL) t->levels[i] = at_most(truncated(t->x[i] * per_unit + (half + 0.5f)), 2 * half - 1);
    }
    put(t, 0, 0, to_half(scale));
    put_small(t, 2, bits);
}

INLINE void small_affine(Tile *t, int bits) {
    int top = (1 << bits) - 1;
    floats w[SMALL], high = t->x[0];
    Line line = {.base = t->x[0]};
    if (t->guided) {
        weigh(t, 0, SMALL, t->row_variance, w);
        search_affine(1, SMALL, top, GUIDED, t->x, w, t->levels, &line);
    } else {
        EACH(i, SMALL) line.base = lesser(t->x[i], line.base), high = greater(t->x[i], high);
        floats per_unit = inverse(line.scale = (high - line.base) / (float)top);
        EACH(i, SMALL) t->levels[i] = at_most(truncated((t->x[i] - line.base) * per_unit + 0.5f), top);
    }
    put(t, 0, 0, to_half(line.scale));
    put(t, 2, 0, to_half(line.base));
    put_small(t, 4, bits);
}

static void q4_0(Tile *t) { small_symmetric(t, 4); }
static void q5_0(Tile *t) { small_symmetric(t, 5); }
static void q4_1(Tile *t) { small_affine(t, 4); }
static void q5_1(Tile *t) { small_affine(t, 5); }

/* Word i of each lane's block. */
INLINE void transpose(void *to, const char *const *blocks, int count) {
    EACH(i, count) {
        words column;
        _Pragma("GCC unroll 16") EACH(lane, LANES) {
            uint32_t word;
            memcpy(&word, blocks[lane] + 4 * i, 4);
            column[lane] = word;
        }
        memcpy((words *)to + i, &column, sizeof column);
    }
}

INLINE void widen(floats *x, int type, const char *const *blocks, int n) {
    words pairs[SUPER / 2];
    transpose(type == F32 ? (void *)x : (void *)pairs, blocks, type == F32 ? n : n / 2);
    if (type == BF16) EACH(i, n / 2) x[2 * i] = (floats)(pairs[i] << 16), x[2 * i + 1] = (floats)(pairs[i] & 0xffff0000);
    if (type == F16) EACH(i, n / 2) x[2 * i] = from_half((ints)pairs[i]), x[2 * i + 1] = from_half((ints)(pairs[i] >> 16));
}

/* Of the rows from `row` on, one in each lane. */
static floats row_variances(const char *source, int type, size_t row, size_t rows, size_t columns) {
    floats x[SMALL], sum = all(0);
    const char *blocks[LANES];
    for (size_t start = 0; start < columns; start += SMALL) {
        EACH(lane, LANES) blocks[lane] = source + ((row + lane < rows ? row + lane : row) * columns + start) * (type == F32 ? 4 : 2);
        widen(x, type, blocks, SMALL);
        EACH(i, SMALL) sum += x[i] * x[i];
    }
    return sum / (float)columns;
}

INLINE void quantize(void (*kernel)(Tile *), int n, int bytes, const char *source, int type, char *out, size_t rows,
                     size_t columns, const float *importance) {
    Tile t;
    t.guided = importance != NULL;
    size_t per_row = columns / n, count = rows * per_row, known = -1;
    floats variances = all(0);
    for (size_t first = 0; first < count; first += LANES) {
        int filled = count - first < LANES ? count - first : LANES; /* the other lanes repeat the last block */
        const char *blocks[LANES], *guides[LANES];
        EACH(lane, LANES) {
            size_t block = first + (lane < filled ? lane : filled - 1);
            blocks[lane] = source + block * n * (type == F32 ? 4 : 2);
            if (!t.guided) continue;
            size_t row = block / per_row;
            guides[lane] = (const char *)(importance + (block - row * per_row) * n);
            if (n == SMALL && row / LANES != known) {
                variances = row_variances(source, type, (known = row / LANES) * LANES, rows, columns);
            }
            t.row_variance[lane] = variances[row % LANES];
        }
        widen(t.x, type, blocks, n);
        if (t.guided) transpose(t.importance, guides, n);
        EACH(i, (bytes + 3) / 4) t.out[i] = (words){0};
        kernel(&t);
        EACH(lane, filled) {
            uint32_t block[MOST_WORDS];
            EACH(i, (bytes + 3) / 4) block[i] = t.out[i][lane];
            memcpy(out + (first + lane) * bytes, block, bytes);
        }
    }
}

/* `importance` is null, or has a value for each column. */
#define EXPORT(name, n, bytes)                                                                                   \
    void to_##name(const char *source, int type, char *out, size_t rows, size_t columns, const float *importance) { \
        quantize(name, n, bytes, source, type, out, rows, columns, importance);                                  \
    }

EXPORT(q2_k, SUPER, 84)
EXPORT(q3_k, SUPER, 110)
EXPORT(q4_k, SUPER, 144)
EXPORT(q5_k, SUPER, 176)
EXPORT(q6_k, SUPER, 210)
EXPORT(iq4_xs, SUPER, 136)
EXPORT(iq4_nl, SMALL, 18)
EXPORT(q4_0, SMALL, 18)
EXPORT(q4_1, SMALL, 20)
EXPORT(q5_0, SMALL, 22)
EXPORT(q5_1, SMALL, 24)
