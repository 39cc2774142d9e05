/* Q8_0 straight from bf16, f16 or f32, with exactly the arithmetic of gguf-py's quantizer.
   Every loop is branch-free so that the compiler vectorises it. Compile with -ffp-contract=off. */
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#define KERNEL __attribute__((target_clones("avx2", "default")))
#else
#define KERNEL
#endif
#define INLINE static inline __attribute__((always_inline))

enum { BLOCK = 32, BLOCK_BYTES = 34, GROUP = 16 };

INLINE float from_bits(uint32_t bits) { float value; memcpy(&value, &bits, 4); return value; }
INLINE uint32_t to_bits(float value) { uint32_t bits; memcpy(&bits, &value, 4); return bits; }
INLINE uint32_t choose(int condition, uint32_t yes, uint32_t no) { return (yes & -(uint32_t)condition) | (no & ((uint32_t)condition - 1)); }

INLINE uint32_t widen_bf16(uint32_t half) { return half << 16; }
INLINE uint32_t widen_f32(uint32_t bits) { return bits; }
INLINE uint32_t widen_f16(uint32_t half) {
    int32_t magnitude = half & 0x7fff;
    uint32_t normal = ((uint32_t)magnitude << 13) + choose(magnitude >= 0x7c00, 224u << 23, 112u << 23);
    uint32_t subnormal = to_bits((float)magnitude * 0x1p-24f);
    return (half & 0x8000) << 16 | choose(magnitude < 0x400, subnormal, normal);
}

/* A float that is not negative, to f16, rounding to nearest even. */
INLINE uint32_t narrow(float value) {
    int32_t bits = to_bits(value) & 0x7fffffff;
    uint32_t normal = ((uint32_t)bits - (112u << 23) + 0xfff + ((bits >> 13) & 1)) >> 13;
    uint32_t subnormal = to_bits(value + 0.5f) - 0x3f000000; /* the addition does the rounding */
    uint32_t too_large = choose(bits > 0x7f800000, 0x7e00, 0x7c00);
    return choose(bits >= 0x47800000, too_large, choose(bits < 0x38800000, subnormal, normal));
}

INLINE void quantize_group(const uint32_t *restrict x, uint8_t *restrict out, size_t blocks) {
    float largest[GROUP] = {0}, inverse[GROUP];
    uint32_t scale[GROUP], usable[GROUP];
    for (size_t b = 0; b < blocks; b++) {
        int32_t most = 0; /* as integers, magnitudes keep their order and NaN is the largest */
        for (int i = 0; i < BLOCK; i++) {
            int32_t magnitude = x[b * BLOCK + i] & 0x7fffffff;
            most = magnitude > most ? magnitude : most;
        }
        largest[b] = from_bits(most);
    }
    for (int b = 0; b < GROUP; b++) {
        float d = largest[b] / 127.0f, id = 1.0f / d;
        /* Where 1/d overflows, numpy's NaNs become zeros. So do the values beside a NaN or an Inf. */
        usable[b] = choose(((int32_t)to_bits(id) < 0x7f800000) & ((int32_t)to_bits(largest[b]) < 0x7f800000), ~0u, 0);
        inverse[b] = from_bits(to_bits(id) & usable[b]);
        scale[b] = narrow(d);
    }
    for (size_t b = 0; b < blocks; b++, out += BLOCK_BYTES) {
        out[0] = scale[b] & 0xff;
        out[1] = scale[b] >> 8;
        for (int i = 0; i < BLOCK; i++) {
            float value = from_bits(x[b * BLOCK + i] & usable[b]) * inverse[b];
            /* Adding the float just below one half and truncating rounds ties away from zero, exactly. */
            out[2 + i] = (uint8_t)(int32_t)(value + from_bits((to_bits(value) & 0x80000000) | 0x3effffff));
        }
    }
}

#define DEFINE(name, type)                                                          \
    KERNEL void q8_0_from_##name(const type *restrict in, uint8_t *restrict out, size_t blocks) { \
        uint32_t x[GROUP * BLOCK];                                                  \
        for (size_t done = 0; done < blocks; done += GROUP) {                       \
            size_t count = blocks - done < GROUP ? blocks - done : GROUP;           \
            for (size_t i = 0; i < count * BLOCK; i++) x[i] = widen_##name(in[done * BLOCK + i]); \
            quantize_group(x, out + done * BLOCK_BYTES, count);                     \
        }                                                                           \
    }

DEFINE(bf16, uint16_t)
DEFINE(f16, uint16_t)
DEFINE(f32, uint32_t)
