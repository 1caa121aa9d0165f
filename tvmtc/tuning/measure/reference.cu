// The reference on the GPU: one thread for each output, sharing no code with the kernels that it checks.
// Defined ahead of this text: the one kernel to compile, in capitals, since all of them would take a second; ELEMENT,
// the tensors' type; SUM, which is int for integer layers and else float; and for `finish`, EPILOGUE, statements that
// return the layer's epilogue of `sum` and `residual`.
#include <cuda_fp16.h>

struct bfloat16 {
  unsigned short bits;
  __device__ operator float() const { return __uint_as_float((unsigned)bits << 16); }
};

struct e4m3 {
  unsigned char bits;
  __device__ operator float() const {
    const int exponent = bits >> 3 & 15, fraction = bits & 7;
    const float size = (exponent ? (8 + fraction) << (exponent - 1) : fraction) / 512.f;
    return (bits & 127) == 127 ? __uint_as_float(0x7fc00000u) : bits & 128 ? -size : size;
  }
};

// What correct rounding may take from a float, where that is far more than a kernel's own error.
template <class T> __device__ float rounding(const T*, float) { return 0.f; }
__device__ float rounding(const e4m3*, float want) {
  return fmaxf(__uint_as_float(__float_as_uint(want) & 0x7f800000u), 1.f / 64) / 16;
}

struct Axis { long long size, outputs, window, stride, before, dilation; };
struct Geometry { Axis axes[3]; long long batch, in_channels, out_channels, groups, channels_first, transposed; };
// A float layer has scales of 1, zero points of 0 and no bounds. sum_scale is 0 unless the sum is rounded to it.
struct Epilogue { double x_zero, residual_scale, residual_zero, sum_scale, sum_zero, y_scale, y_zero, low, high; };

#define EACH(i, count) \
  for (long long i = (long long)blockIdx.x * blockDim.x + threadIdx.x; i < (count); i += (long long)gridDim.x * blockDim.x)

// The input position that a tap joins with an output position, or -1.
__device__ int source(const Axis& axis, int at, int tap, bool transposed) {
  const int shift = tap * (int)axis.dilation - (int)axis.before, stride = axis.stride;
  if (transposed && (at < shift || (at - shift) % stride)) return -1;
  const int other = transposed ? (at - shift) / stride : at * stride + shift;
  return other >= 0 && other < axis.size ? other : -1;
}

#ifdef CONVOLVE
// w is [tap][input channel][output channel], so that neighbouring threads read neighbouring weights.
// channels is [output channel][bias, scale of the sum, zero point of the weights].
extern "C" __global__ void convolve(Geometry g, Epilogue e, const ELEMENT* x, const ELEMENT* w, const double* channels,
                                    SUM* sums) {
  const Axis d = g.axes[0], h = g.axes[1], v = g.axes[2];
  const long long inputs = d.size * h.size * v.size, outputs = d.outputs * h.outputs * v.outputs;
  const int depth = g.in_channels / g.groups;
  const long long pixel_step = g.channels_first ? 1 : g.in_channels, channel_step = g.channels_first ? inputs : 1;
  EACH(i, g.batch * outputs * g.out_channels) {
    const long long k = i % g.out_channels, pixel = i / g.out_channels % outputs, n = i / g.out_channels / outputs;
    const int front = pixel / v.outputs / h.outputs, top = pixel / v.outputs % h.outputs, left = pixel % v.outputs;
    const ELEMENT* image = x + n * inputs * g.in_channels + k / (g.out_channels / g.groups) * depth * channel_step;
    const ELEMENT* weights = w + k;
    const SUM x_zero = e.x_zero, w_zero = channels[3 * k + 2];
    SUM sum = 0;
    for (int t = 0; t < d.window; t++)
      for (int r = 0; r < h.window; r++)
        for (int s = 0; s < v.window; s++, weights += depth * g.out_channels) {
          const int z = source(d, front, t, g.transposed), row = source(h, top, r, g.transposed);
          const int column = source(v, left, s, g.transposed);
          if (z < 0 || row < 0 || column < 0) continue;
          const ELEMENT* from = image + ((z * h.size + row) * v.size + column) * pixel_step;
          for (int c = 0; c < depth; c++)
            sum += ((SUM)from[c * channel_step] - x_zero) * ((SUM)weights[c * g.out_channels] - w_zero);
        }
    sums[g.channels_first ? (n * g.out_channels + k) * outputs + pixel : i] = sum;
  }
}
#endif

#ifdef FINISH
__device__ double clamp(double v, double low, double high) { return fmin(fmax(v, low), high); }

__device__ double epilogue(double sum, double residual) { EPILOGUE }

// Each sum becomes its result, in place. `run` elements in a row belong to one channel.
extern "C" __global__ void finish(long long count, long long run, long long out_channels, Epilogue e, const double* channels,
                                  const ELEMENT* residual, void* values) {
  EACH(at, count) {
    const long long k = at / run % out_channels;
    const SUM sum = ((const SUM*)values)[at];
    double real = (sum + channels[3 * k]) * channels[3 * k + 1];
    if (e.sum_scale) {  // in fp32, as the kernels do it: the other side of a tie is a whole step away
      const float steps = rintf((float)(sum + channels[3 * k]) * (float)channels[3 * k + 1]);
      real = clamp(steps, e.low - e.sum_zero, e.high - e.sum_zero) * e.sum_scale;
    }
    const double addend = residual ? ((float)residual[at] - e.residual_zero) * e.residual_scale : 0.;
    ((float*)values)[at] = clamp(epilogue(real, addend) / e.y_scale + e.y_zero, e.low, e.high);
  }
}
#endif

#ifdef MAX_POOL
// Of a 2-D, channels-last y. The axes describe the pooling.
extern "C" __global__ void max_pool(Geometry g, const float* y, float* pooled) {
  const Axis h = g.axes[1], v = g.axes[2];
  EACH(i, g.batch * h.outputs * v.outputs * g.out_channels) {
    const long long k = i % g.out_channels, pixel = i / g.out_channels, n = pixel / v.outputs / h.outputs;
    float largest = -3e38f;
    for (int r = 0; r < h.window; r++)
      for (int s = 0; s < v.window; s++) {
        const int row = source(h, pixel / v.outputs % h.outputs, r, false), column = source(v, pixel % v.outputs, s, false);
        if (row >= 0 && column >= 0) largest = fmaxf(largest, y[((n * h.size + row) * v.size + column) * g.out_channels + k]);
      }
    pooled[i] = largest;
  }
}
#endif

#ifdef WEIGHT_GRADIENT
// Adds to dw, which starts as zeros. Each of a weight's `shares` threads takes some lines of dy.
extern "C" __global__ void weight_gradient(Geometry g, long long shares, const ELEMENT* x, const ELEMENT* dy, float* dw) {
  const Axis d = g.axes[0], h = g.axes[1], v = g.axes[2];
  const long long inputs = d.size * h.size * v.size, outputs = d.outputs * h.outputs * v.outputs;
  const long long depth = g.in_channels / g.groups, taps = d.window * h.window * v.window;
  const long long count = g.out_channels * taps * depth;
  const long long x_step = g.channels_first ? 1 : g.in_channels, dy_step = g.channels_first ? 1 : g.out_channels;
  EACH(i, count * shares) {
    const long long k = i % count / depth / taps, c = k / (g.out_channels / g.groups) * depth + i % depth;
    const int tap = i / depth % taps, t = tap / v.window / h.window, r = tap / v.window % h.window, s = tap % v.window;
    double total = 0.;
    for (long long line = i / count; line < g.batch * d.outputs * h.outputs; line += shares) {
      const long long n = line / h.outputs / d.outputs, front = line / h.outputs % d.outputs, top = line % h.outputs;
      const int z = source(d, front, t, g.transposed), row = source(h, top, r, g.transposed);
      if (z < 0 || row < 0) continue;
      const ELEMENT* from = x + n * inputs * g.in_channels + c * (g.channels_first ? inputs : 1);
      const ELEMENT* by = dy + n * outputs * g.out_channels + k * (g.channels_first ? outputs : 1);
      from += (z * h.size + row) * v.size * x_step, by += (front * h.outputs + top) * v.outputs * dy_step;
      float sum = 0.f;
      for (int left = 0; left < v.outputs; left++) {
        const int column = source(v, left, s, g.transposed);
        if (column >= 0) sum += (float)from[column * x_step] * (float)by[left * dy_step];
      }
      total += sum;
    }
    atomicAdd(dw + i % count, (float)total);
  }
}
#endif

#ifdef COMPARE
// Leaves the bits of the largest error in `worst`; the bits of positive floats order as integers do.
// With a scale of 0 the result is in integers, and the error is in steps beyond the half that rounding takes.
extern "C" __global__ void compare(const ELEMENT* got, const float* want, long long count, float scale, unsigned* worst) {
  unsigned mine = 0;
  EACH(i, count) {
    const float value = (float)got[i];
    if (value == want[i] || (value != value && want[i] != want[i])) continue;  // as with Inf or NaN on both sides
    const float gap = fabsf(value - want[i]) - rounding(got, want[i]);
    if (gap <= 0.f) continue;
    const float error = scale ? gap / (fabsf(want[i]) + scale) : fmaxf(gap - .5f, 0.f);
    const unsigned bits = error == error ? __float_as_uint(error) : 0x7f800000u;  // a NaN counts as infinite
    if (bits > mine) mine = bits;
  }
  if (mine > *worst) atomicMax(worst, mine);
}
#endif
