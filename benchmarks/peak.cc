// Prints the GFLOP/s of this many threads that do nothing but AVX-512's dot products of bfloat16 pairs.
#include <immintrin.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <thread>
#include <vector>

// Enough sums that none has to wait for its last addition.
constexpr int kSums = 24, kFlops = 64;
constexpr long kRounds = 4000000;

void Multiply() {
  __m512 sums[kSums] = {};
  __m512bh factor = (__m512bh)_mm512_set1_epi16(0x3c00);
  for (long round = 0; round < kRounds; ++round) {
#pragma GCC unroll 24
    for (__m512& sum : sums) {
      sum = _mm512_dpbf16_ps(sum, factor, factor);
      asm volatile("" : "+v"(sum));
    }
  }
}

int main(int, char** arguments) {
  double least = 1e9;
  std::vector<std::thread> threads(std::atoi(arguments[1]));
  for (int trial = 0; trial < 15; ++trial) {
    const auto start = std::chrono::steady_clock::now();
    for (std::thread& thread : threads) thread = std::thread(Multiply);
    for (std::thread& thread : threads) thread.join();
    least = std::min(least, std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count());
  }
  std::printf("%.0f\n", threads.size() * kRounds * kSums * kFlops / least / 1e9);
}
