// Copies a caller's carry into a contiguous [outer, 3, inner], and checks its counts. scan_plan.py defines Wide.

struct GatherJob {
  const Wide* carry;
  Wide* gathered;
  bool* faults;  // one for each warp
  i64 outer, inner;
  Layout layout;
};

template <class T> __device__ bool is_count(T v) {
  if constexpr (is_complex<T>) return v.im == 0 && is_count(v.re);
  else return v >= (T)0 && v < (T)(1ll << 53) && (T)(i64)v == v;
}

extern "C" __global__ void __launch_bounds__(THREADS) gather(const __grid_constant__ GatherJob job) {
  const i64 line = (i64)blockIdx.x * THREADS + threadIdx.x, row = line / job.inner * 3, column = line % job.inner;
  bool is_faulty = false;
  if (line < job.outer * job.inner) {
    Wide entries[3];
    Column<Wide, true>(job.carry, job.layout, column, job.inner).read(entries, row, 1);
    for (int u = 0; u < 3; u++) job.gathered[(row + u) * job.inner + column] = entries[u];
    is_faulty = !is_count(entries[1]) || !is_count(entries[2]);
  }
  const bool has_fault = __ballot_sync(ALL_LANES, is_faulty);
  if (line % 32 == 0) job.faults[line / 32] = has_fault;
}
