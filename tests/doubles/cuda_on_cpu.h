// The subset of CUDA C that our kernels need to compile for the CPU. Blocks run one at a time, with a fiber per thread.
// It checks their logic, and does not model a GPU's memory ordering or speed.
#include <setjmp.h>
#include <ucontext.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <functional>
#include <numeric>
#include <random>
#include <tuple>
#include <utility>
#include <vector>

extern "C" {
#include "kernel_table.h"
}

#define __global__
#define __device__
#define __shared__ static
#define __launch_bounds__(threads)
using std::isfinite, std::max, std::min;

struct Index {
  unsigned x, y;
};
static Index threadIdx, blockIdx, blockDim;

namespace fibers {
constexpr int MAX_THREADS = 1024, STACK_BYTES = 32 << 10;
struct Barrier {
  int arrived, generation;
};
static jmp_buf scheduler, threads[MAX_THREADS];
static bool started[MAX_THREADS], finished[MAX_THREADS];
static char stacks[MAX_THREADS][STACK_BYTES];
static Barrier block_barrier, warp_barriers[MAX_THREADS / 32];
static long progress;
static std::function<void()> body;

static void yield_fiber() {
  if (!_setjmp(threads[threadIdx.x])) _longjmp(scheduler, 1);
}

static void wait_at_barrier(Barrier& barrier, int size) {
  int generation = barrier.generation;
  ++progress;
  if (++barrier.arrived == size) barrier = {0, generation + 1};
  while (barrier.generation == generation) yield_fiber();
}

static void run_fiber() {
  for (;; yield_fiber()) body(), finished[threadIdx.x] = true, ++progress;
}

__attribute__((noinline)) static void resume_fiber(int thread) {
  threadIdx.x = thread;
  if (_setjmp(scheduler)) return;
  if (std::exchange(started[thread], true)) _longjmp(threads[thread], 1);
  static ucontext_t context;
  getcontext(&context);
  context.uc_stack = {stacks[thread], 0, STACK_BYTES};
  makecontext(&context, run_fiber, 0);
  setcontext(&context);
}

// Each thread runs until it blocks, in a shuffled order, so a missing barrier gives a wrong result. Returns false on a
// deadlock.
static bool run_block() {
  static std::mt19937 rng;
  std::vector<int> order(blockDim.x);
  std::iota(order.begin(), order.end(), 0);
  std::fill_n(finished, MAX_THREADS, false);
  while (!order.empty()) {
    long before = progress;
    std::shuffle(order.begin(), order.end(), rng);
    for (int thread : order) resume_fiber(thread);
    std::erase_if(order, [](int thread) { return finished[thread]; });
    if (progress == before) return false;
  }
  return true;
}

// Calls `read` with the array of every lane's `value` in this warp.
template <class Read>
static unsigned exchange_lanes(unsigned value, Read read) {
  static unsigned lanes[MAX_THREADS];
  lanes[threadIdx.x] = value;
  wait_at_barrier(warp_barriers[threadIdx.x / 32], 32);
  unsigned result = read(lanes + threadIdx.x / 32 * 32);
  wait_at_barrier(warp_barriers[threadIdx.x / 32], 32);
  return result;
}

template <auto kernel>
struct Entry;
template <class... Parameters, void (*kernel)(Parameters...)>
struct Entry<kernel> {
  using Values = std::tuple<Parameters...>;

  static bool copy_parameters(void** parameters, void* storage, size_t capacity) {
    if (sizeof(Values) > capacity) return false;
    [&]<size_t... n>(std::index_sequence<n...>) {
      new (storage) Values(*(Parameters*)parameters[n]...);
    }(std::index_sequence_for<Parameters...>{});
    return true;
  }

  static bool run(const unsigned grid[2], unsigned thread_count, void* storage) {
    body = [=] { std::apply(kernel, *(Values*)storage); };
    blockDim = {thread_count, 1};
    for (blockIdx.y = 0; blockIdx.y < grid[1]; ++blockIdx.y)
      for (blockIdx.x = 0; blockIdx.x < grid[0]; ++blockIdx.x)
        if (!run_block()) return false;
    return true;
  }
};
}  // namespace fibers

#define KERNEL_ENTRY(kernel) {#kernel, fibers::Entry<kernel>::copy_parameters, fibers::Entry<kernel>::run}

inline void __syncthreads() { fibers::wait_at_barrier(fibers::block_barrier, blockDim.x); }
inline unsigned __shfl_sync(unsigned, unsigned value, int lane) {
  return fibers::exchange_lanes(value, [&](unsigned* lanes) { return lanes[lane]; });
}
inline unsigned __ballot_sync(unsigned, bool value) {
  return fibers::exchange_lanes(value << threadIdx.x % 32,
                                [](unsigned* lanes) { return std::reduce(lanes, lanes + 32); });
}
inline int atomicAdd(int* target, int value) { return std::exchange(*target, *target + value); }
inline int atomicOr(int* target, int value) { return std::exchange(*target, *target | value); }
inline int __popc(unsigned value) { return __builtin_popcount(value); }
inline int __clzll(unsigned long long value) { return value ? __builtin_clzll(value) : 64; }
inline float half_to_float(unsigned short bits) {
  int exponent = bits >> 10 & 31, mantissa = bits & 1023;
  float magnitude = exponent ? std::ldexp(1024.0f + mantissa, exponent - 25) : std::ldexp((float)mantissa, -24);
  if (exponent == 31) magnitude = mantissa ? NAN : INFINITY;
  return bits >> 15 ? -magnitude : magnitude;
}
inline unsigned __float_as_uint(float value) { return __builtin_bit_cast(unsigned, value); }
inline float __uint_as_float(unsigned value) { return __builtin_bit_cast(float, value); }
