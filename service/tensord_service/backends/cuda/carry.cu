// Gathers a carry that a caller gave into a contiguous [outer, 3, inner], and checks its counts. The plan defines Wide.

struct Gathering {
  const Wide* given;
  Wide* gathered;
  bool* faults;  // one for each warp
  i64 outer, inner;
  Layout layout;
};

template <class T> __device__ bool is_count(T v) {
  if constexpr (is_complex<T>) return v.im == 0 && is_count(v.re);
  else return v >= (T)0 && v < (T)(1ll << 53) && (T)(i64)v == v;
}

extern "C" __global__ void __launch_bounds__(THREADS) gather(const __grid_constant__ Gathering job) {
  const i64 line = (i64)blockIdx.x * THREADS + threadIdx.x, row = line / job.inner * 3, column = line % job.inner;
  bool is_faulty = false;
  if (line < job.outer * job.inner) {
    Wide own[3];
    Column<Wide, true>(job.given, job.layout, column, job.inner).read(own, row, 1);
    for (int u = 0; u < 3; u++) job.gathered[(row + u) * job.inner + column] = own[u];
    is_faulty = !is_count(own[1]) || !is_count(own[2]);
  }
  const bool has_fault = __ballot_sync(ALL, is_faulty);
  if (line % 32 == 0) job.faults[line / 32] = has_fault;
}
