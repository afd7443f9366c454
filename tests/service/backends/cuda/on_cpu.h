// Runs a CUDA kernel's own source on the CPU, for tests: each thread of a block is a fiber that yields at a barrier.
// It suits kernels whose threads all reach the same barriers and shuffles. It checks logic, not speed.
#include <string.h>
#include <ucontext.h>

#define __device__
#define __global__
#define __noinline__
#define __shared__ static
#define __launch_bounds__(...)
#define __grid_constant__

extern "C" {
// Including math.h would slow down the compilation of every kernel.
#define UNARY(name) double name(double); float name##f(float);
#define BINARY(name) double name(double, double); float name##f(float, float);
UNARY(acos) UNARY(acosh) UNARY(asin) UNARY(asinh) UNARY(atan) UNARY(atanh) UNARY(ceil) UNARY(cos) UNARY(cosh) UNARY(erf)
UNARY(exp) UNARY(expm1) UNARY(fabs) UNARY(floor) UNARY(log) UNARY(log10) UNARY(log1p) UNARY(log2) UNARY(rint) UNARY(sin)
UNARY(sinh) UNARY(sqrt) UNARY(tan) UNARY(tanh) UNARY(trunc)
BINARY(atan2) BINARY(copysign) BINARY(fmax) BINARY(fmin) BINARY(hypot) BINARY(pow)
double nan(const char*), ldexp(double, int), frexp(double, int*);
}
inline bool isinf(double v) { return __builtin_isinf(v); }
inline bool isfinite(double v) { return __builtin_isfinite(v); }
template <class T> T min(T a, T b) { return a < b ? a : b; }
template <class T> T max(T a, T b) { return a > b ? a : b; }

static struct { unsigned x; } threadIdx, blockIdx;
static ucontext_t scheduler, fibers[256];
static void *to_scheduler[5], *to_fiber[256][5];
static unsigned mailbox[256];

template <class To, class From> To same_bits(From v) { To t; memcpy(&t, &v, sizeof t); return t; }
inline unsigned __float_as_uint(float v) { return same_bits<unsigned>(v); }
inline float __uint_as_float(unsigned u) { return same_bits<float>(u); }
inline unsigned short narrow(float v) { return same_bits<unsigned short>((_Float16)v); }
inline float widen(unsigned short h) { return same_bits<_Float16>(h); }
inline int __clz(unsigned u) { return __builtin_clz(u); }

// swapcontext makes a system call, so it only starts a fiber. These jumps switch between running ones.
__attribute__((noinline)) static void jump(void** to) { __builtin_longjmp(to, 1); }
__attribute__((noinline)) static void __syncthreads() {
  if (!__builtin_setjmp(to_fiber[threadIdx.x])) jump(to_scheduler);
}
__attribute__((noinline)) static void resume(bool is_started) {
  if (__builtin_setjmp(to_scheduler)) return;
  if (is_started) jump(to_fiber[threadIdx.x]);
  swapcontext(&scheduler, &fibers[threadIdx.x]);
}

template <class Read> unsigned exchange(unsigned sent, Read read) {
  mailbox[threadIdx.x] = sent;
  __syncthreads();
  unsigned got = read(mailbox + threadIdx.x / 32 * 32, (int)threadIdx.x % 32);
  __syncthreads();
  return got;
}
inline unsigned __shfl_up_sync(unsigned, unsigned v, int d) {
  return exchange(v, [d](unsigned* warp, int lane) { return warp[lane >= d ? lane - d : lane]; });
}
inline unsigned __ballot_sync(unsigned, bool v) {
  return exchange(v, [](unsigned* warp, int) {
    unsigned all = 0;
    for (int k = 0; k < 32; k++) all |= warp[k] << k;
    return all;
  });
}

// Calls a kernel whose one parameter is a struct. Returns 1 if its threads did not all reach the same barriers.
struct Parameter { long long words[512]; };  // CUDA's limit. Any struct too large for registers is passed alike.
typedef void Kernel(Parameter);
extern "C" int launch(Kernel* kernel, unsigned blocks, unsigned threads, const char* job, unsigned size) {
  alignas(16) static char stacks[256][1 << 14];
  static Kernel* body;
  static Parameter parameter;
  static unsigned running;
  body = kernel;
  memcpy(&parameter, job, size);
  for (unsigned block = 0; block < blocks; block++) {
    blockIdx.x = blocks - 1 - block;  // no order is promised, of blocks or of threads
    for (unsigned t = 0; t < threads; t++) {
      getcontext(&fibers[t]);
      fibers[t].uc_stack.ss_sp = stacks[t], fibers[t].uc_stack.ss_size = sizeof stacks[t];
      makecontext(&fibers[t], [] {
        body(parameter);
        running--;
        jump(to_scheduler);
      }, 0);
    }
    running = threads;
    for (unsigned round = 0; running; round++) {
      if (running != threads) return 1;
      for (unsigned t = 0; t < threads; t++) {
        threadIdx.x = block % 2 ? threads - 1 - t : t;
        resume(round > 0);
      }
    }
  }
  return 0;
}
