// What all our kernels share: the element types that C++ lacks, and casts between all types. It includes no header, so
// that NVRTC compiles it without the CUDA toolkit.

typedef long long i64;
typedef unsigned long long u64;

constexpr int THREADS = 256, WARPS = THREADS / 32;  // in a block
constexpr unsigned ALL_LANES = 0xffffffffu;

#ifdef __CUDACC__
__device__ inline unsigned short narrow(float v) {
  unsigned short h;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(v));
  return h;
}
__device__ inline float widen(unsigned short h) {
  float v;
  asm("cvt.f32.f16 %0, %1;" : "=f"(v) : "h"(h));
  return v;
}
#endif

struct f16 {
  unsigned short bits;
  f16() = default;
  __device__ explicit f16(float v) : bits(narrow(v)) {}
  __device__ operator float() const { return widen(bits); }
};

struct bf16 {
  unsigned short bits;
  bf16() = default;
  __device__ explicit bf16(float v) {
    const unsigned u = __float_as_uint(v);
    bits = v != v ? 0x7fc0 : (u + 0x7fff + (u >> 16 & 1)) >> 16;
  }
  __device__ operator float() const { return __uint_as_float((unsigned)bits << 16); }
};

template <class Part> struct alignas(2 * sizeof(Part)) Complex {
  Part re, im;
};
typedef Complex<float> c64;
typedef Complex<double> c128;

__device__ inline c128 operator+(c128 a, c128 b) { return {a.re + b.re, a.im + b.im}; }
__device__ inline c128 operator*(c128 a, c128 b) { return {a.re * b.re - a.im * b.im, a.re * b.im + a.im * b.re}; }

template <class A, class B> constexpr bool same = false;
template <class A> constexpr bool same<A, A> = true;
template <class T> constexpr bool is_half = same<T, f16> || same<T, bf16>;
template <class T> constexpr bool is_complex = same<T, c64> || same<T, c128>;

// Half precision goes through float, as on the CPU. Nothing casts complex to real.
template <class To, class From> __device__ To cast(From v) {
  if constexpr (same<To, From>) {
    return v;
  } else if constexpr (is_complex<To>) {
    typedef decltype(To::re) Part;
    if constexpr (is_complex<From>) return {(Part)v.re, (Part)v.im};
    else return {cast<Part>(v), 0};
  } else if constexpr (is_half<To> || is_half<From>) {
    return To((float)v);
  } else {
    return (To)v;
  }
}

// The bits of the fraction, for the types whose NaN a cast to double would change.
template <class T> constexpr int fraction_bits = same<T, float> ? 23 : same<T, f16> ? 10 : same<T, bf16> ? 7 : 0;

// These two cast to and from the wider type of a carry. Unlike with `cast`, a NaN comes back with the same bits.
template <class Wide, class T> __device__ Wide to_carry(T v) {
  if constexpr (fraction_bits<T> > 0) {
    if (v != v) {
      u64 bits = 0;
      memcpy(&bits, &v, sizeof v);
      bits = bits >> (8 * sizeof v - 1) << 63 | 0x7ffull << 52 | bits << (64 - fraction_bits<T>) >> 12;
      double wide;
      memcpy(&wide, &bits, sizeof wide);
      return wide;
    }
  }
  return cast<Wide>(v);
}

template <class T, class Wide> __device__ T from_carry(Wide v) {
  if constexpr (fraction_bits<T> > 0) {
    if (v != v) {
      constexpr u64 SIGN = 1ull << (8 * sizeof(T) - 1), LEAD = 1ull << fraction_bits<T>;
      u64 bits;
      memcpy(&bits, &v, sizeof v);
      const u64 fraction = bits << 12 >> (64 - fraction_bits<T>);
      bits = (bits >> 63) * SIGN | (SIGN - LEAD) | (fraction ? fraction : LEAD / 2);
      T narrowed;
      memcpy(&narrowed, &bits, sizeof narrowed);
      return narrowed;
    }
  }
  return cast<T>(v);
}

// Returns a count that a carry stores in an element of any type.
template <class T> __device__ i64 count_in(T v) {
  if constexpr (is_complex<T>) return (i64)v.re;
  else return (i64)v;
}
