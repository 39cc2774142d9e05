/* The searches for a block's scale. Each does ggml's arithmetic, operation for operation, in every lane at once.
   A branch of ggml's is a choice between two results here. `x` are the values, and `w` their weights. */
#include "lanes.h"

#define NEGLIGIBLE 1e-15f
enum { MOST = 32 }; /* values in one search */

/* The first of the values that lie furthest from zero. */
INLINE floats extreme(int n, const floats *x) {
    floats found = all(0);
    EACH(i, n) found = pick(magnitude(x[i]) > magnitude(found), x[i], found);
    return found;
}

INLINE floats largest(int n, const floats *x) {
    floats found = all(0);
    EACH(i, n) found = greater(x[i], found);
    return found;
}

INLINE floats total(int n, const floats *x) {
    floats sum = all(0);
    EACH(i, n) sum += x[i];
    return sum;
}

INLINE floats squares(int n, const floats *x) {
    floats sum = all(0);
    EACH(i, n) sum += x[i] * x[i];
    return sum;
}

/* The weighted least-squares fit of levels to values: the scale is along / norm. */
typedef struct { floats along, norm; } Fit;

INLINE floats scale_of(Fit fit) { return pick(fit.norm > 0, fit.along / fit.norm, all(0)); }
INLINE ints beats(Fit fit, floats best) { return (fit.norm > 0) & (fit.along * fit.along > best * fit.norm); }

INLINE Fit choose(ints where, Fit yes, Fit no) {
    return (Fit){pick(where, yes.along, no.along), pick(where, yes.norm, no.norm)};
}

INLINE void count(Fit *fit, floats x, floats w, floats level) {
    fit->along += w * x * level;
    fit->norm += w * level * level;
}

/* A scale for the levels -half to half - 1, which are stored from 0. It tries 19 steps. */
INLINE floats search_symmetric(int n, int half, const floats *x, const floats *w, ints *levels, int tame) {
    floats peak = extreme(n, x), wx[MOST], scale = all(0), best = all(0), chosen = all(0);
    EACH(i, n) wx[i] = w[i] * x[i];
    EACH(trial, 19) {
        int offset = !trial ? 0 : trial < 10 ? trial - 10 : trial - 9;
        floats per_unit = -(half + 0.1f * offset) / peak;
        Fit fit = {all(0), all(0)};
        EACH(i, n) {
            floats l = level(per_unit * x[i], -half, half - 1, tame);
            fit.along += wx[i] * l;
            fit.norm += w[i] * l * l;
        }
        ints better = trial ? beats(fit, best) : all_ints(-1);
        scale = pick(better, pick(fit.norm != 0, fit.along / fit.norm, all(0)), scale);
        best = pick(better, scale * fit.along, best);
        chosen = pick(better, per_unit, chosen);
    }
    ints empty = magnitude(peak) < NEGLIGIBLE;
    EACH(i, n) levels[i] = ~empty & (to_ints(level(chosen * x[i], -half, half - 1, tame)) + half);
    return pick(empty, all(0), scale);
}

/* Moves one level at a time for as long as the fit gains, in up to five rounds. Levels that are unsigned bytes wrap. */
INLINE Fit descend(int n, int low, int high, const floats *x, const floats *w, floats *levels, Fit fit) {
    EACH(round, 5) {
        ints moved = all_ints(0);
        EACH(i, n) {
            Fit other = {fit.along - w[i] * x[i] * levels[i], fit.norm - w[i] * levels[i] * levels[i]};
            ints possible = low ? other.along > 0 : (other.along > 0) & (other.norm > 0);
            floats wanted = level(x[i] * other.norm / other.along, low ? low : -2 * ROUNDABLE, high, 0);
            if (!anywhere(possible &= wanted != levels[i])) continue;
            count(&other, x[i], w[i], wanted);
            ints gains = possible & (other.along * other.along * fit.norm > fit.along * fit.along * other.norm);
            gains &= low ? other.norm > 0 : gains;
            levels[i] = pick(gains, low ? wanted : to_floats(to_ints(wanted) & 255), levels[i]);
            fit = choose(gains, other, fit);
            moved |= gains;
        }
        if (!anywhere(moved)) break;
    }
    return fit;
}

/* Q3_K's levels -4 to 3, without an importance matrix. */
INLINE floats search_by_descent(const floats *x, ints *levels) {
    floats peak = extreme(16, x), per_unit = -4 / peak, w[16], l[16];
    Fit fit = {all(0), all(0)};
    EACH(i, 16) count(&fit, x[i], w[i] = x[i] * x[i], l[i] = level(per_unit * x[i], -4, 3, 1));
    fit = descend(16, -4, 3, x, w, l, fit);
    ints empty = magnitude(peak) < NEGLIGIBLE;
    EACH(i, 16) levels[i] = ~empty & (to_ints(l[i]) + 4);
    return pick(empty, all(0), scale_of(fit));
}

/* One scale for the sub-blocks' own, as unsigned bytes up to `top`. */
static floats search_unsigned(int n, int top, const floats *x, const floats *w, ints *levels) {
    floats peak = all(0), chosen = all(0), best = all(0), l[16];
    EACH(i, n) peak = greater(peak, x[i]);
    EACH(trial, 9) {
        int offset = !trial ? 0 : trial < 5 ? trial - 5 : trial - 4;
        floats per_unit = (0.1f * offset + top) / peak, unit = 1 / per_unit, error = all(0);
        EACH(i, n) {
            ints rounded = nearest(per_unit * x[i]);
            floats miss = x[i] - unit * to_floats(trial ? at_most(rounded, top) : rounded & 255);
            error += w[i] * miss * miss;
        }
        ints better = trial ? error < best : all_ints(-1);
        best = pick(better, error, best);
        chosen = pick(better, per_unit, chosen);
    }
    Fit fit = {all(0), all(0)};
    EACH(i, n) {
        ints rounded = at_most(nearest(chosen * x[i]), top);
        count(&fit, x[i], w[i], to_floats(rounded));
        l[i] = to_floats(rounded & 255);
    }
    fit = descend(n, 0, top, x, w, l, fit);
    ints empty = peak < NEGLIGIBLE;
    EACH(i, n) levels[i] = ~empty & to_ints(l[i]);
    return pick(empty, all(0), scale_of(fit));
}

/* A value is scale * level + base. */
typedef struct { floats scale, base; } Line;
/* The steps to try. `absolute` errors are not squared. A `bounded` search clamps a level before it rounds it. */
typedef struct { float first, step; int steps, absolute, bounded; } Steps;
typedef struct { floats l, ll, lx; } Moments;

/* A step's sums each wait for the last addition, so `runs` searches, of n values each, go side by side. */
enum { RUNS = 4 };
#define EACH_RUN _Pragma("GCC unroll 4") EACH(r, runs)

INLINE void measure(int runs, int n, const Line *lines, const floats *x, const floats *w, const floats *l, int absolute,
                    floats *errors) {
    EACH_RUN errors[r] = all(0);
    _Pragma("GCC unroll 4") EACH(i, n) EACH_RUN {
        floats miss = lines[r].scale * l[r * n + i] + lines[r].base - x[r * n + i];
        errors[r] += w[r * n + i] * (absolute ? magnitude(miss) : miss * miss);
    }
}

/* Here a line's scale is in levels for each unit. */
INLINE void place(int runs, int n, int top, const Line *grids, const floats *x, const floats *w, floats *l, int tame,
                  Moments *sums) {
    /* In one loop, each sum would wait for a long chain of operations, which is slower than reading `l` again. */
    EACH_RUN _Pragma("GCC unroll 8") EACH(i, n) {
        l[r * n + i] = level(grids[r].scale * (x[r * n + i] - grids[r].base), 0, top, tame);
    }
    Moments own[RUNS];
    EACH_RUN own[r] = (Moments){all(0), all(0), all(0)};
    _Pragma("GCC unroll 4") EACH(i, n) EACH_RUN {
        floats weighted = w[r * n + i] * l[r * n + i];
        own[r].l += weighted;
        own[r].ll += weighted * l[r * n + i];
        own[r].lx += weighted * x[r * n + i];
    }
    EACH_RUN sums[r] = own[r];
}

INLINE Line choose_line(ints where, Line yes, Line no) {
    return (Line){pick(where, yes.scale, no.scale), pick(where, yes.base, no.base)};
}

/* Lines for the levels 0 to `top`, whose bases are not above zero. */
INLINE void search_affine(int runs, int n, int top, Steps steps, const floats *x, const floats *w, ints *levels, Line *best) {
    floats low[RUNS], high[RUNS], sum_w[RUNS], sum_x[RUNS], least[RUNS], errors[RUNS], l[RUNS * MOST];
    Line start[RUNS], chosen[RUNS], grids[RUNS], lines[RUNS];
    Moments sums[RUNS];
    ints flat[RUNS], refined[RUNS], solvable[RUNS];
    EACH_RUN {
        low[r] = high[r] = x[r * n], sum_w[r] = w[r * n], sum_x[r] = w[r * n] * x[r * n];
        for (int i = r * n + 1; i < r * n + n; i++) {
            low[r] = lesser(x[i], low[r]);
            high[r] = greater(x[i], high[r]);
            sum_w[r] += w[i];
            sum_x[r] += w[i] * x[i];
        }
        start[r] = (Line){all(0), lesser(all(0), low[r])};
        flat[r] = high[r] == start[r].base, refined[r] = all_ints(0);
        chosen[r] = (Line){(float)top / (high[r] - start[r].base), start[r].base};
        best[r] = (Line){1 / chosen[r].scale, start[r].base};
    }
    place(runs, n, top, chosen, x, w, l, 0, sums);
    measure(runs, n, best, x, w, l, steps.absolute, least);
    EACH(trial, steps.steps + 1) {
        ints wild = all_ints(0);
        EACH_RUN {
            grids[r] = (Line){(steps.first + steps.step * trial + top) / (high[r] - best[r].base), best[r].base};
            wild |= ~(flat[r] | (magnitude(grids[r].scale * (low[r] - best[r].base)) < ROUNDABLE));
        }
        if (!steps.bounded && anywhere(wild)) place(runs, n, top, grids, x, w, l, 0, sums);
        else place(runs, n, top, grids, x, w, l, 1, sums);
        EACH_RUN {
            floats determinant = sum_w[r] * sums[r].ll - sums[r].l * sums[r].l;
            floats scale = (sum_w[r] * sums[r].lx - sum_x[r] * sums[r].l) / determinant;
            floats base = (sums[r].ll * sum_x[r] - sums[r].l * sums[r].lx) / determinant;
            lines[r] = (Line){pick(base > 0, sums[r].lx / sums[r].ll, scale), lesser(all(0), base)};
            solvable[r] = determinant > 0;
        }
        measure(runs, n, lines, x, w, l, steps.absolute, errors);
        EACH_RUN {
            ints better = solvable[r] & (errors[r] < least[r]);
            chosen[r] = choose_line(better, grids[r], chosen[r]);
            best[r] = choose_line(better, lines[r], best[r]);
            least[r] = pick(better, errors[r], least[r]);
            refined[r] |= better;
        }
    }
    EACH_RUN {
        for (int i = r * n; i < r * n + n; i++) {
            floats value = chosen[r].scale * (x[i] - chosen[r].base), wrapped = level(value, 0, top, 0);
            levels[i] = ~flat[r] & to_ints(steps.bounded ? pick(refined[r], level(value, 0, top, 1), wrapped) : wrapped);
        }
        best[r] = choose_line(flat[r], start[r], best[r]);
    }
}

static const int CURVE[16] = {-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113}; /* IQ4's levels */

INLINE ints curve_index(floats value) {
    ints index = all_ints(15);
    _Pragma("GCC unroll 15") EACH(k, 15) index += value < 0.5f * (CURVE[k] + CURVE[k + 1]);
    return index;
}

INLINE floats curve_level(floats value) {
    ints found = all_ints(CURVE[15]);
    _Pragma("GCC unroll 15") EACH(k, 15) found -= (value < 0.5f * (CURVE[k] + CURVE[k + 1])) & (CURVE[k + 1] - CURVE[k]);
    return to_floats(found);
}

/* The steps after the first span 12%, and the curve's boundaries lie 23% apart or more. So over all of them a value
   takes one of two neighbouring levels, which are looked up once. */
INLINE floats search_curve(const floats *x, const floats *w) {
    floats peak = extreme(32, x), first = 1 / (-peak / (float)CURVE[0]), boundary[32];
    floats from = (float)(CURVE[0] - 7) / peak, to = (float)(CURVE[0] + 7) / peak;
    Fit fit = {all(0), all(0)}, below[32], above[32];
    EACH(i, 32) {
        floats own = curve_level(first * x[i]), one = curve_level(from * x[i]), other = curve_level(to * x[i]);
        floats lower = lesser(one, other), upper = greater(one, other);
        fit.along += w[i] * own * x[i];
        fit.norm += w[i] * own * own;
        below[i] = (Fit){w[i] * lower * x[i], w[i] * lower * lower};
        above[i] = (Fit){w[i] * upper * x[i], w[i] * upper * upper};
        boundary[i] = 0.5f * (lower + upper);
    }
    floats scale = scale_of(fit), best = scale * fit.along;
    for (int offset = -7; offset <= 7; offset++) {
        floats per_unit = (float)(CURVE[0] + offset) / peak;
        fit = (Fit){all(0), all(0)};
        EACH(i, 32) {
            Fit term = choose(per_unit * x[i] < boundary[i], below[i], above[i]);
            fit.along += term.along;
            fit.norm += term.norm;
        }
        ints better = beats(fit, best);
        scale = pick(better, fit.along / fit.norm, scale);
        best = pick(better, scale * fit.along, best);
    }
    return pick(magnitude(peak) < NEGLIGIBLE, all(0), scale);
}
