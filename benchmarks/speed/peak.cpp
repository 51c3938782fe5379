// peak THREADS: int8 multiply-adds a second, from the CPU's best vector instruction on registers alone.
#include <omp.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>

// BYTES is a register's width, and so the products of one instruction. CHAINS must hide its latency.
#if defined(__AVX512VNNI__)
constexpr int BYTES = 64, CHAINS = 24;
#define NAME "vpdpbusd (512 bits)"
#define STEP(sum, x) asm volatile("vpdpbusd %1, %1, %0" : "+v"(sum) : "v"(x))
#elif defined(__AVX512BW__)
constexpr int BYTES = 64, CHAINS = 24;
#define NAME "vpmaddubsw (512 bits)"
#define STEP(sum, x) asm volatile("vpmaddubsw %1, %0, %0" : "+v"(sum) : "v"(x))
#elif defined(__AVXVNNI__)
constexpr int BYTES = 32, CHAINS = 14;
#define NAME "vpdpbusd (256 bits)"
#define STEP(sum, x) asm volatile("%{vex%} vpdpbusd %1, %1, %0" : "+x"(sum) : "x"(x))
#elif defined(__AVX2__)
// A real kernel must also widen and add up these products, so none can reach this bound.
constexpr int BYTES = 32, CHAINS = 14;
#define NAME "vpmaddubsw (256 bits)"
#define STEP(sum, x) asm volatile("vpmaddubsw %1, %0, %0" : "+x"(sum) : "x"(x))
#elif defined(__ARM_FEATURE_DOTPROD)
constexpr int BYTES = 16, CHAINS = 24;
#define NAME "sdot"
#define STEP(sum, x) asm volatile("sdot %0.4s, %1.16b, %1.16b" : "+w"(sum) : "w"(x))
#else
#error "The int8 peak needs AVX2 or Arm's dot product. Leave it out of --extras."
#endif
typedef int Vector __attribute__((vector_size(BYTES)));

constexpr long STEPS = 1 << 16, PIECES_A_THREAD = 32, TRIALS = 16;

void piece() {
  const Vector x = Vector{} + 0x01020304;
  Vector sums[CHAINS] = {};
  for (long step = 0; step < STEPS; ++step) {
#pragma GCC unroll 32
    for (int chain = 0; chain < CHAINS; ++chain) STEP(sums[chain], x);
  }
}

int main(int count, char** arguments) {
  if (count != 2) return 2;
  const long threads = atol(arguments[1]), pieces = threads * PIECES_A_THREAD;
  double best = 0;
  for (long trial = 0; trial < TRIALS; ++trial) {
    const double started = omp_get_wtime();
#pragma omp parallel for schedule(dynamic) num_threads(threads)
    for (long i = 0; i < pieces; ++i) piece();
    best = std::max(best, double(pieces) * STEPS * CHAINS * BYTES / (omp_get_wtime() - started));
  }
  printf("{\"instruction\": \"%s\", \"rate\": %.0f}\n", NAME, best);
}
