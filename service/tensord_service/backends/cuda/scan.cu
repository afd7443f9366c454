// The scan kernels, over any rule. The launch plan defines In, State, Index, C, ITEMS, BLOCKS_PER_SM, STRIDED and
// COLUMNS before this file. The tensor is [outer, n, inner], and results are contiguous. The order of combining is fixed,
// so floating results repeat from run to run. Index holds a position in a line; offsets always have 64 bits.

constexpr int THREADS = 256, WARPS = THREADS / 32;
constexpr unsigned ALL = 0xffffffffu;
typedef State::Value T;
static_assert(sizeof(State) <= 32 && sizeof(State) % 4 == 0, "the plan gives a partial result 32 bytes");

// `layout` is a count, and then a size and a stride for each dim, from the fastest.
__device__ inline In fetch(const In* __restrict__ x, const i64* __restrict__ layout, i64 offset) {
  if (!STRIDED) return x[offset];
  i64 at = 0;
  for (int d = 0; d < (int)layout[0]; d++) {
    at += offset % layout[2 * d + 1] * layout[2 * d + 2];
    offset /= layout[2 * d + 1];
  }
  return x[at];
}

template <class S> __device__ Index index_of(S state) {
  if constexpr (S::indexed) return state.index;
  else return 0;
}

__device__ inline State shuffle_up(State state, int distance) {
  unsigned words[sizeof(State) / 4];
  memcpy(words, &state, sizeof state);
#pragma unroll
  for (unsigned& word : words) word = __shfl_up_sync(ALL, word, distance);
  memcpy(&state, words, sizeof state);
  return state;
}

// Each thread brings the total of its rows, and whether a line starts among them. It gets the total of what lies
// above them in its column, and `carry` moves on to the end of the tile. The caller must pass a barrier between calls.
__device__ inline State scan_block(State mine, bool restarts, State& carry) {
  __shared__ State totals[WARPS][C];
  __shared__ bool restarted[WARPS][C];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, c = lane % C;
  const unsigned column = (unsigned)(ALL / ((1ull << C) - 1)) << c;
  const unsigned starts = __ballot_sync(ALL, restarts) & column & (ALL >> (31 - lane));
  const int reach = starts ? 31 - __clz(starts) : 0;
#pragma unroll
  for (int d = C; d < 32; d *= 2) {
    State above = shuffle_up(mine, d);
    if (lane - d >= reach) mine = above.then(mine);
  }
  if (lane >= 32 - C) {
    totals[warp][c] = mine;
    restarted[warp][c] = starts;
  }
  __syncthreads();
  State prefix = carry;
#pragma unroll
  for (int w = 0; w < WARPS; w++) {
    if (w == warp) prefix = carry;
    carry = restarted[w][c] ? totals[w][c] : carry.then(totals[w][c]);
  }
  if (C == 32) return prefix;
  State above = shuffle_up(mine, C);
  return lane < C ? prefix : starts & ~(1u << lane) ? above : prefix.then(above);
}

#define PARAMETERS                                                                                             \
  const In *__restrict__ x, const i64 *__restrict__ layout, T *__restrict__ values, i64 *__restrict__ indices, \
      State *partials, i64 outer, i64 n, i64 inner, i64 length, i64 pieces, i64 reverse
#define ARGUMENTS x, layout, values, indices, partials, outer, n, inner, length, pieces, reverse

// The tensor is read as outer * n rows that restart every n rows. A block walks down `length` rows of C columns, a
// tile at a time. If lines are cut into pieces, a first launch (Reduce) totals each piece into `partials`.
template <bool Reduce> __device__ void walk_tiles(PARAMETERS) {
  constexpr int GROUPS = THREADS / C, ROWS = GROUPS * ITEMS, CELLS = THREADS * (ITEMS + 1);
  __shared__ T tile[CELLS];
  __shared__ Index tile_at[State::indexed && !Reduce ? CELLS : 1];
  const int c = threadIdx.x % C, g = threadIdx.x / C;
  auto cell = [c](int row) { return (row + row / ITEMS) * C + c; };  // padded against bank conflicts

  const unsigned strips = (inner + C - 1) / C, range = blockIdx.x / strips, piece = range % (unsigned)pieces;
  const i64 column = (i64)(blockIdx.x % strips) * C + c, line = range / (unsigned)pieces;
  const i64 begin = pieces > 1 ? line * n + piece * length : range * length;
  const i64 rows = min(length, (pieces > 1 ? (line + 1) * n : outer * n) - begin);
  const i64 step = reverse ? -inner : inner;
  i64 offset = (reverse ? (outer * n - 1) * inner : 0) + (begin + g) * step + column;

  In loaded[ITEMS] = {};
  auto rows_left = [&](i64 done) { return column < inner ? (int)max(min(rows - done, (i64)ROWS), (i64)0) - g : 0; };
  auto load = [&](i64 from, int left) {
#pragma unroll
    for (int u = 0; u < ITEMS; u++)
      if (u * GROUPS < left) loaded[u] = fetch(x, layout, from + u * GROUPS * step);
  };
  load(offset, rows_left(0));

  State carry = {};
  if (!Reduce && piece) {  // Fold the earlier pieces. Idle threads come first, so that a restart hides them.
    const int each = (piece + GROUPS - 1) / GROUPS, stop = (int)piece - (GROUPS - 1 - g) * each;
    const int from = max(stop - each, 0);
    const State* earlier = partials + line * pieces * inner + min(column, inner - 1);
    State mine = earlier[from * inner];
#pragma unroll 8
    for (int p = from + 1; p < stop; p++) mine = mine.then(earlier[p * inner]);
    scan_block(mine, from == 0, carry);
  }

  const int advance = n > ROWS ? ROWS : ROWS % (int)n;
  Index position = piece * length + (n > ROWS ? g * ITEMS : g * ITEMS % (int)n);  // of this thread's first row
  for (i64 done = 0; done < rows; done += ROWS, offset += ROWS * step) {
#pragma unroll
    for (int u = 0; u < ITEMS; u++) tile[cell(u * GROUPS + g)] = cast<T>(loaded[u]);  // the dynamic cast
    load(offset + ROWS * step, rows_left(done + ROWS));
    __syncthreads();

    State own[ITEMS];
    int first_start = Reduce && !done && !g ? 0 : ITEMS;
    Index p = position;
#pragma unroll
    for (int u = 0; u < ITEMS; u++) {
      const bool start = !Reduce && p == 0;
      const State next = State::of(tile[cell(g * ITEMS + u)], p);
      own[u] = u == 0 || start ? next : own[u ? u - 1 : 0].then(next);
      if (start) first_start = min(first_start, u);
      if (++p == (Index)n && !Reduce) p = 0;
    }
    if ((position += advance) >= (Index)n) position -= n;
    const State prefix = scan_block(own[ITEMS - 1], first_start < ITEMS, carry);
    if constexpr (!Reduce) {
#pragma unroll
      for (int u = 0; u < ITEMS; u++) {
        const State state = u < first_start ? prefix.then(own[u]) : own[u];
        tile[cell(g * ITEMS + u)] = state.result();
        if (State::indexed) tile_at[cell(g * ITEMS + u)] = reverse ? (Index)n - 1 - index_of(state) : index_of(state);
      }
      __syncthreads();
      const int left = rows_left(done);
#pragma unroll
      for (int u = 0; u < ITEMS; u++)
        if (u * GROUPS < left) {
          values[offset + u * GROUPS * step] = tile[cell(u * GROUPS + g)];
          if (State::indexed) indices[offset + u * GROUPS * step] = tile_at[cell(u * GROUPS + g)];
        }
    }
  }
  if (Reduce && !g && column < inner) partials[range * inner + column] = carry;  // a line's last piece is never read
}

#if COLUMNS
// With columns enough to fill the card, a thread walks down one of them, and needs no shared memory.
extern "C" __global__ void __launch_bounds__(THREADS) scan(PARAMETERS) {
  const i64 column = (i64)blockIdx.x * THREADS + threadIdx.x, step = reverse ? -inner : inner;
  if (column >= outer * inner) return;
  i64 offset = (column / inner * n + (reverse ? n - 1 : 0)) * inner + column % inner;
  State state = {};
  for (i64 done = 0; done < n; done += ITEMS, offset += ITEMS * step) {
    In loaded[ITEMS] = {};
#pragma unroll
    for (int u = 0; u < ITEMS; u++)
      if (done + u < n) loaded[u] = fetch(x, layout, offset + u * step);
#pragma unroll
    for (int u = 0; u < ITEMS; u++)
      if (done + u < n) {
        const State next = State::of(cast<T>(loaded[u]), reverse ? n - 1 - done - u : done + u);
        state = done + u ? state.then(next) : next;
        values[offset + u * step] = state.result();
        if (State::indexed) indices[offset + u * step] = index_of(state);
      }
  }
}
#else
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) scan(PARAMETERS) { walk_tiles<false>(ARGUMENTS); }
extern "C" __global__ void __launch_bounds__(THREADS, BLOCKS_PER_SM) total(PARAMETERS) { walk_tiles<true>(ARGUMENTS); }
#endif
