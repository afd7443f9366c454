// Reading an operand where it lies. It is seen as outer * n rows of `inner` columns, and may have any strides.

constexpr int THREADS = 256, WARPS = THREADS / 32;
constexpr unsigned ALL = 0xffffffffu;

struct Dim {
  i64 size, stride;
};

// The dims that make up the columns, and then those of the rows: of each at least one, from the fastest.
struct Layout {
  i64 column_dims, row_dims;
  Dim dims[64];
};

// The slowest dim needs no division, and most operands have no other.
__device__ inline i64 locate(const Dim* dims, int faster, i64 slowest_stride, i64 position) {
  i64 at = 0;
#pragma unroll 1
  for (int d = 0; d < faster; d++) {
    const i64 rest = position / dims[d].size;
    at += (position - rest * dims[d].size) * dims[d].stride;
    position = rest;
  }
  return at + position * slowest_stride;
}

template <class Element, bool Strided> struct Column {
  const Element* top;
  const Dim* dims;
  int faster;
  i64 stride;

  __device__ Column(const Element* first, const Layout& layout, i64 column, i64 inner) {
    if constexpr (Strided) {
      const int across = (int)layout.column_dims - 1;
      top = first + locate(layout.dims, across, layout.dims[across].stride, column);
      dims = layout.dims + layout.column_dims, faster = (int)layout.row_dims - 1, stride = dims[faster].stride;
    } else {
      top = first + column, dims = nullptr, faster = 0, stride = inner;
    }
  }

  // Reads the first `wanted` of Count rows that lie `spacing` apart, and leaves the rest of `into` as it is.
  template <int Count> __device__ void read(Element (&into)[Count], i64 row, int spacing, int wanted = Count) const {
    if (Strided && faster) {
#pragma unroll
      for (int u = 0; u < Count; u++)
        if (u < wanted) into[u] = top[locate(dims, faster, stride, row + u * spacing)];
    } else {
      const Element* at = top + row * stride;
#pragma unroll
      for (int u = 0; u < Count; u++, at += spacing * stride)
        if (u < wanted) into[u] = *at;
    }
  }
};
