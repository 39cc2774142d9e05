/* Vectors in which each lane is a block of its own, so that every float sum keeps the order that it has in ggml.
   The compiler's target sets the width: 16 with AVX-512, 8 with AVX2, and else 4, as with NEON and SSE. */
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "blocks are assembled in little-endian words"
#endif

#if defined(LANES) /* any other width, for tests */
#elif defined(__AVX512F__)
#define LANES 16
#define X86(name) _mm512_##name##_ps
#elif defined(__AVX2__)
#define LANES 8
#define X86(name) _mm256_##name##_ps
#elif defined(__SSE2__)
#define LANES 4
#define X86(name) _mm_##name##_ps
#else
#define LANES 4
#endif
#ifdef X86
#include <immintrin.h>
#endif

typedef float floats __attribute__((vector_size(4 * LANES)));
typedef int32_t ints __attribute__((vector_size(4 * LANES))); /* a comparison gives -1 where it holds */
typedef uint32_t words __attribute__((vector_size(4 * LANES)));

#define INLINE static inline __attribute__((always_inline))
#define EACH(i, count) for (int i = 0; i < (count); i++)

INLINE floats all(float value) { return value - (floats){0}; }
INLINE ints all_ints(int32_t value) { return value + (ints){0}; }
INLINE floats to_floats(ints value) { return __builtin_convertvector(value, floats); }
INLINE ints to_ints(floats value) { return __builtin_convertvector(value, ints); }
INLINE ints pick_ints(ints where, ints yes, ints no) { return (where & yes) | (~where & no); }
INLINE floats pick(ints where, floats yes, floats no) { return (floats)pick_ints(where, (ints)yes, (ints)no); }
INLINE floats magnitude(floats value) { return (floats)((ints)value & 0x7fffffff); }
INLINE floats inverse(floats value) { return pick(value != 0, 1 / value, all(0)); }
INLINE ints at_most(ints value, int32_t limit) { return pick_ints(value < limit, value, all_ints(limit)); }
INLINE ints between(ints value, int32_t low, int32_t high) { return pick_ints(value < low, all_ints(low), at_most(value, high)); }
INLINE ints signed_byte(ints value) { return ((value & 255) ^ 128) - 128; }

/* Of equal values, or with a NaN, these give the second. */
#ifdef X86
INLINE floats lesser(floats a, floats b) { return X86(min)(a, b); }
INLINE floats greater(floats a, floats b) { return X86(max)(a, b); }
INLINE floats root(floats value) { return X86(sqrt)(value); }
#else
INLINE floats lesser(floats a, floats b) { return pick(a < b, a, b); }
INLINE floats greater(floats a, floats b) { return pick(a > b, a, b); }
INLINE floats root(floats value) {
    EACH(lane, LANES) value[lane] = __builtin_sqrtf(value[lane]);
    return value;
}
#endif

INLINE int anywhere(ints where) {
    uint64_t pairs[LANES / 2], found = 0;
    memcpy(pairs, &where, sizeof where);
    EACH(i, LANES / 2) found |= pairs[i];
    return found != 0;
}

/* Adding this leaves a float's nearest integer in its lowest bits. Past ROUNDABLE they wrap around, as they do in ggml. */
#define ROUNDER 12582912.0f
#define ROUNDABLE 4e6f

INLINE ints nearest(floats value) { return ((ints)(value + ROUNDER) & 0x7fffff) - 0x400000; }

/* To the nearest integer, with ties to even, for a ROUNDABLE value. A zero may have either sign. */
#if defined(X86) && LANES == 8
INLINE floats round_small(floats value) { return _mm256_round_ps(value, _MM_FROUND_TO_NEAREST_INT | _MM_FROUND_NO_EXC); }
#else
INLINE floats round_small(floats value) { return value + ROUNDER - ROUNDER; }
#endif

/* The nearest integer from `low` to `high`. `tame` is faster, and equal for a value that is ROUNDABLE. */
INLINE floats level(floats value, float low, float high, int tame) {
    floats bounded = lesser(greater(tame ? value : to_floats(nearest(value)), all(low)), all(high));
    return tame ? round_small(bounded) : bounded;
}

/* Towards zero. What no integer holds becomes 0, as the lowest byte of x86's result is. */
INLINE ints truncated(floats value) { return to_ints(pick(magnitude(value) < 2e9f, value, all(0))); }

INLINE floats from_half(ints half) {
    ints size = half & 0x7fff;
    ints normal = (size << 13) + pick_ints(size >= 0x7c00, all_ints(224 << 23), all_ints(112 << 23));
    ints bits = pick_ints(size < 0x400, (ints)(to_floats(size) * 0x1p-24f), normal);
    return (floats)((words)bits | (words)(half & 0x8000) << 16);
}

/* Rounding to nearest even. */
INLINE ints to_half(floats value) {
    ints bits = (ints)magnitude(value);
    ints normal = (ints)(((words)bits - (112u << 23) + 0xfff + (words)(bits >> 13 & 1)) >> 13);
    ints subnormal = (ints)(magnitude(value) + 0.5f) - 0x3f000000; /* the addition does the rounding */
    ints too_large = pick_ints(bits > 0x7f800000, all_ints(0x7e00), all_ints(0x7c00));
    ints size = pick_ints(bits >= 0x47800000, too_large, pick_ints(bits < 0x38800000, subnormal, normal));
    return size | ((ints)value >> 16 & 0x8000);
}
