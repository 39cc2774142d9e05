/* SHA-256's compression function (FIPS 180-4), for processors that have AVX-512 and no SHA instructions.

   A round has two halves of the same form: one makes the next e, and one the next a. Here they run side by side in one
   vector, with a two rounds behind e, which halves the instructions. That leaves room for a second message, so the
   lanes are (e, e', a, a'). The schedules of eight blocks are made at once. */
#include <cpuid.h>
#include <immintrin.h>
#include <stddef.h>
#include <stdint.h>

int sha256_can_run(void) { return __builtin_cpu_supports("avx512vl") != 0; }

int sha256_in_hardware(void) {
    unsigned eax, ebx, ecx, edx;
    return __get_cpuid_count(7, 0, &eax, &ebx, &ecx, &edx) && (ebx & bit_SHA);
}

#define KERNEL __attribute__((target("avx512f,avx512vl")))
#define INLINE static inline __attribute__((always_inline)) KERNEL
#define PRAGMA(text) _Pragma(#text)
#define UNROLL(times) PRAGMA(GCC unroll times)

enum { BLOCK = 64, ROUNDS = 64, BATCH = 8, E_LANES = 0x3, A_LANES = 0xc };
enum { XOR = 0x96, CHOOSE = 0xb8, MAJORITY = 0xe8 }; /* truth tables; CHOOSE picks by its second operand */

static const uint32_t K[ROUNDS] = {
    0x428a2f98, 0x71374491, 0xb5c0fbcf, 0xe9b5dba5, 0x3956c25b, 0x59f111f1, 0x923f82a4, 0xab1c5ed5,
    0xd807aa98, 0x12835b01, 0x243185be, 0x550c7dc3, 0x72be5d74, 0x80deb1fe, 0x9bdc06a7, 0xc19bf174,
    0xe49b69c1, 0xefbe4786, 0x0fc19dc6, 0x240ca1cc, 0x2de92c6f, 0x4a7484aa, 0x5cb0a9dc, 0x76f988da,
    0x983e5152, 0xa831c66d, 0xb00327c8, 0xbf597fc7, 0xc6e00bf3, 0xd5a79147, 0x06ca6351, 0x14292967,
    0x27b70a85, 0x2e1b2138, 0x4d2c6dfc, 0x53380d13, 0x650a7354, 0x766a0abb, 0x81c2c92e, 0x92722c85,
    0xa2bfe8a1, 0xa81a664b, 0xc24b8b70, 0xc76c51a3, 0xd192e819, 0xd6990624, 0xf40e3585, 0x106aa070,
    0x19a4c116, 0x1e376c08, 0x2748774c, 0x34b0bcb5, 0x391c0cb3, 0x4ed8aa4a, 0x5b9cca4f, 0x682e6ff3,
    0x748f82ee, 0x78a5636f, 0x84c87814, 0x8cc70208, 0x90befffa, 0xa4506ceb, 0xbef9a3f7, 0xc67178f2,
};

#define small_sigma(x, p, q, r) \
    _mm256_ternarylogic_epi32(_mm256_ror_epi32(x, p), _mm256_ror_epi32(x, q), _mm256_srli_epi32(x, r), XOR)
#define load(address) _mm_loadu_si128((const __m128i *)(address))
#define rotated(x, e, a) _mm_rorv_epi32(x, _mm_setr_epi32(e, e, a, a))
#define join(e, a) _mm_blend_epi32(e, a, A_LANES)

/* Four big-endian words from each of eight blocks, as four vectors with a lane for each block. */
INLINE void gather(const uint8_t *const *blocks, int offset, __m256i *words) {
    const __m128i swap = _mm_setr_epi8(3, 2, 1, 0, 7, 6, 5, 4, 11, 10, 9, 8, 15, 14, 13, 12);
    __m256i rows[4];
    for (int i = 0; i < 4; i++) {
        rows[i] = _mm256_inserti128_si256(_mm256_castsi128_si256(load(blocks[i] + offset)), load(blocks[i + 4] + offset), 1);
        rows[i] = _mm256_shuffle_epi8(rows[i], _mm256_broadcastsi128_si256(swap));
    }
    __m256i low01 = _mm256_unpacklo_epi32(rows[0], rows[1]), high01 = _mm256_unpackhi_epi32(rows[0], rows[1]);
    __m256i low23 = _mm256_unpacklo_epi32(rows[2], rows[3]), high23 = _mm256_unpackhi_epi32(rows[2], rows[3]);
    words[0] = _mm256_unpacklo_epi64(low01, low23);
    words[1] = _mm256_unpackhi_epi64(low01, low23);
    words[2] = _mm256_unpacklo_epi64(high01, high23);
    words[3] = _mm256_unpackhi_epi64(high01, high23);
}

/* -(K + W) for each round and each of eight blocks. */
INLINE void schedule(const uint8_t *const *blocks, uint32_t *minus_kw) {
    __m256i w[ROUNDS], *out = (__m256i *)minus_kw;
    UNROLL(1) for (int t = 0; t < 16; t += 4) gather(blocks, 4 * t, w + t);
    for (int t = 0; t < 16; t++) out[t] = _mm256_sub_epi32(_mm256_set1_epi32(-K[t]), w[t]);
    UNROLL(4) for (int t = 16; t < ROUNDS; t++) {
        __m256i early = _mm256_add_epi32(_mm256_add_epi32(w[t - 16], small_sigma(w[t - 15], 7, 18, 3)), w[t - 7]);
        w[t] = _mm256_add_epi32(early, small_sigma(w[t - 2], 17, 19, 10));
        out[t] = _mm256_sub_epi32(_mm256_set1_epi32(-K[t]), w[t]);
    }
}

/* Keeps the compiler from regrouping a sum: the terms that are known early must be added first. */
INLINE __m128i settled(__m128i value) { __asm__("" : "+v"(value)); return value; }

/* One round. x[0] is the newest (e, a), and x[3] the oldest.
   The next e is Σ1 + Ch + h + K + W + d. The next a is Σ0 + Maj + e - d. */
INLINE void step(__m128i *x, const uint32_t *minus_kw) {
    __m128i oldest = _mm_mask_sub_epi32(x[3], E_LANES, load(minus_kw), x[3]);
    __m128i early = settled(_mm_sub_epi32(_mm_shuffle_epi32(x[1], _MM_SHUFFLE(1, 0, 3, 2)), oldest));
    __m128i logic = _mm_mask_ternarylogic_epi32(x[2], E_LANES, x[0], x[1], CHOOSE);
    logic = _mm_mask_ternarylogic_epi32(logic, A_LANES, x[0], x[1], MAJORITY);
    __m128i sigma = _mm_ternarylogic_epi32(rotated(x[0], 6, 2), rotated(x[0], 11, 13), rotated(x[0], 25, 22), XOR);
    x[3] = x[2], x[2] = x[1], x[1] = x[0], x[0] = _mm_add_epi32(settled(_mm_add_epi32(early, logic)), sigma);
}

/* The state is (e, a), (f, b), (g, c), (h, d). In the first two steps only e counts, and in the last two only a. */
INLINE void compress(__m128i *state, const uint32_t *minus_kw) {
    __m128i x[4] = {join(state[0], state[2]), join(state[1], state[3]), state[2], state[3]};
    UNROLL(64) for (int t = 0; t < ROUNDS; t++) {
        step(x, minus_kw + BATCH * t);
        if (t < 2) x[0] = join(x[0], state[1 - t]);
    }
    __m128i e[4] = {x[0], x[1], x[2], x[3]};
    step(x, minus_kw);
    step(x, minus_kw);
    for (int i = 0; i < 4; i++) state[i] = _mm_add_epi32(state[i], join(e[i], x[i]));
}

/* Adds the same number of blocks to each of one or two messages. A state is eight words, a to h. */
KERNEL void sha256_blocks(uint32_t *const *states, const uint8_t *const *messages, size_t count, size_t blocks) {
    _Alignas(64) uint32_t minus_kw[BATCH * (ROUNDS + 1)] = {0}, lanes[4][4] = {{0}};
    __m128i state[4];
    for (int i = 0; i < 4; i++) {
        for (size_t m = 0; m < count; m++) lanes[i][m] = states[m][4 + i], lanes[i][2 + m] = states[m][i];
        state[i] = load(lanes[i]);
    }
    for (size_t done = 0, each = BATCH / count; done < blocks; done += each) {
        if (each > blocks - done) each = blocks - done;
        const uint8_t *batch[BATCH];
        for (size_t i = 0; i < BATCH; i++) {
            size_t block = count == 1 ? i : i / 2;
            batch[i] = messages[i & (count - 1)] + BLOCK * (done + (block < each ? block : 0));
            __builtin_prefetch(batch[i] + BLOCK * BATCH);
        }
        schedule(batch, minus_kw);
        for (size_t block = 0; block < each; block++) compress(state, minus_kw + block * count);
    }
    for (int i = 0; i < 4; i++) {
        _mm_storeu_si128((__m128i *)lanes[i], state[i]);
        for (size_t m = 0; m < count; m++) states[m][4 + i] = lanes[i][m], states[m][i] = lanes[i][2 + m];
    }
}
