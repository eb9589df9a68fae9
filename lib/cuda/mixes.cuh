// Works out a tile's angles once, and keeps them in shared memory as a `Mix` for each token and channel.
#pragma once

#include "cuda/side_reads.cuh"

namespace jax_rope::cuda {

// Within a token's mixes, channels are counted from the start of the span, and those outside it follow.
template <class Vec>
__device__ __forceinline__ char* mixes_of(const Launch& launch, uint32_t token, uint32_t vector) {
  return reinterpret_cast<char*>(shared_memory) +
         (token * launch.token_mixes + vector) * mix_bytes_per_vector(Vec::kSize);
}

// The mixes of one word from each of a lane's vectors.
template <class Vec>
struct WordMixes {
  float4 for_a, for_b;

  // `first` holds the mixes of the lane's first vector.
  __device__ __forceinline__ WordMixes(const char* first, const Lane& lane, int w)
      : for_a(reinterpret_cast<const float4*>(first)[w]),
        for_b(reinterpret_cast<const float4*>(first + (lane.b - lane.a) * mix_bytes_per_vector(Vec::kSize))[w]) {}

  template <bool kInterleaved>
  __device__ __forceinline__ void apply(float2& a, float2& b) const {
    const float2 partner_a = kInterleaved ? float2{a.y, a.x} : b, partner_b = kInterleaved ? float2{b.y, b.x} : a;
    a = {Mix<float>{for_a.x, for_a.y}(a.x, partner_a.x), Mix<float>{for_a.z, for_a.w}(a.y, partner_a.y)};
    b = {Mix<float>{for_b.x, for_b.y}(b.x, partner_b.x), Mix<float>{for_b.z, for_b.w}(b.y, partner_b.y)};
  }
};

struct PairTurn {
  CosSin<float> a, b;
};

// Reads one pair's angles, token after token.
template <AngleSource kSource>
class PairReader {
 public:
  __device__ __forceinline__ PairReader(const Angles& angles, const Tile& tile, uint32_t pair, uint32_t channel)
      : angles_(angles), tile_(tile) {
    const bool per_channel = kSource == AngleSource::kTables && angles.per_channel;
    column_a_ = per_channel ? channel : pair;
    column_b_ = per_channel ? channel + angles.half.value : pair;
    if (!angles.axes) return;
    // The axes are in device memory, so no handler has checked them.
    axis_a_ = min(static_cast<uint32_t>(__ldg(angles.axes + column_a_)), angles.last_axis);
    axis_b_ = min(static_cast<uint32_t>(__ldg(angles.axes + column_b_)), angles.last_axis);
  }

  __device__ __forceinline__ PairTurn read(uint32_t token) const {
    if constexpr (kSource == AngleSource::kTables) return look_up(token);
    const DType frequency_dtype = dtype_of(angles_.frequencies, DType::kF32),
                offset_dtype = dtype_of(angles_.offset, DType::kS32);
    const Wide given = position(token, axis_a_);
    Wide frequency, offset;
    frequency.fetch(angles_.frequencies.data, frequency_dtype,
                    tile_.offset(angles_.frequencies.stride, token) + column_a_ * size_of(frequency_dtype));
    offset.fetch(angles_.offset.data, offset_dtype, tile_.offset(angles_.offset.stride, token));
    const double sum = given.value(dtype_of(angles_.positions, DType::kS32)) + offset.value(offset_dtype);
    const CosSin<float> turn = exact_cos_sin<float>(sum, frequency.value(frequency_dtype));
    return {turn, turn};
  }

 private:
  __device__ __forceinline__ static DType dtype_of(const Side& side, DType usual) {
    return kSource == AngleSource::kUsual ? usual : side.dtype;
  }

  __device__ __forceinline__ Wide position(uint32_t token, uint32_t axis) const {
    Wide result{tile_.offset(angles_.positions.stride, token) + axis * angles_.position_axis_stride};
    result.fetch(angles_.positions.data, dtype_of(angles_.positions, DType::kS32), result.low);
    return result;
  }

  __device__ __forceinline__ PairTurn look_up(uint32_t token) const {
    uint32_t a = column_a_ + axis_a_ * angles_.table_axis_stride, b = column_b_ + axis_b_ * angles_.table_axis_stride;
    constexpr uint32_t kAxesAtOnce = 3;  // Each wait for a position holds up the whole block.
#pragma unroll 1
    for (uint32_t first = 0; angles_.lookup && first <= angles_.last_axis; first += kAxesAtOnce) {
      Wide rows[kAxesAtOnce];
#pragma unroll
      for (uint32_t i = 0; i < kAxesAtOnce; ++i) {
        if (first + i <= angles_.last_axis) rows[i] = position(token, first + i);
      }
      bool inside = true;
#pragma unroll
      for (uint32_t i = 0; i < kAxesAtOnce; ++i) {
        inside &= rows[i].below(angles_.table_rows);
        if (first + i == axis_a_) a += rows[i].low * angles_.table_columns;
        if (first + i == axis_b_) b += rows[i].low * angles_.table_columns;
      }
      if (!inside) return {{NAN, NAN}, {NAN, NAN}};
    }
    const DType dtype = angles_.cos.dtype;
    const uint32_t start = tile_.offset(angles_.cos.stride, token);
    Narrow cos_a, sin_a, cos_b, sin_b;
    __builtin_assume(angles_.cos.data != nullptr);
    __builtin_assume(angles_.sin != nullptr);
    cos_a.fetch(angles_.cos.data, start + a * size_of(dtype)), sin_a.fetch(angles_.sin, start + a * size_of(dtype));
    cos_b.fetch(angles_.cos.data, start + b * size_of(dtype)), sin_b.fetch(angles_.sin, start + b * size_of(dtype));
    if (start < angles_.table_ahead.limit) {
      const uint32_t later = start + angles_.table_ahead.distance;
      prefetch(angles_.cos.data + (later + a * size_of(dtype))), prefetch(angles_.sin + (later + a * size_of(dtype)));
      prefetch(angles_.cos.data + (later + b * size_of(dtype))), prefetch(angles_.sin + (later + b * size_of(dtype)));
    }
    return {{cos_a.value(dtype), sin_a.value(dtype)}, {cos_b.value(dtype), sin_b.value(dtype)}};
  }

  const Angles& angles_;
  const Tile& tile_;
  uint32_t column_a_, column_b_, axis_a_ = 0, axis_b_ = 0;
};

template <class Vec>
__device__ __forceinline__ void write_mix(const Launch& launch, uint32_t token, uint32_t first_mix, uint32_t channel,
                                          float2 mix) {
  reinterpret_cast<float2*>(mixes_of<Vec>(launch, token, first_mix + channel / Vec::kSize))[channel % Vec::kSize] = mix;
}

// A thread takes `kBatch` tokens at a time, and so waits for their positions only once.
template <class Vec, AngleSource kSource, bool kWeighted, int kBatch = 1>
__device__ __forceinline__ void fill_span(const Launch& launch, const Tile& tile) {
  const Angles& angles = launch.angles;
  uint32_t first_token = threadIdx.x - angles.first_thread, pair = angles.fill_pairs.take(first_token);
  if (first_token >= min(angles.fill_tokens, tile.tokens)) return;
#pragma unroll 1
  do {
    const uint32_t a = pair + angles.half.divide(pair) * angles.half.value, b = a + angles.half.value;
    Weight weight_a[kNormedStreams], weight_b[kNormedStreams];
#pragma unroll
    for (int s = 0; kWeighted && s < kNormedStreams; ++s) {
      const Stream& stream = launch.streams[s];
      weight_a[s].fetch(stream, tile, stream.span_start * Vec::kSize + a);
      weight_b[s].fetch(stream, tile, stream.span_start * Vec::kSize + b);
    }
    const PairReader<kSource> reader(angles, tile, pair, a);
    uint32_t token = first_token;
#pragma unroll 1
    do {
      PairTurn turns[kBatch];
#pragma unroll
      for (int i = 0; i < kBatch; ++i)
        turns[i] = reader.read(i ? min(token + i * angles.fill_tokens, tile.tokens - 1) : token);
#pragma unroll
      for (int i = 0; i < kBatch; ++i, token += angles.fill_tokens) {
        if (i && token >= tile.tokens) continue;
        const PairMix<float> mix = pair_mix(turns[i].a, turns[i].b, angles.scale, angles.transposed);
#pragma unroll
        for (int s = 0; s < (kWeighted ? kNormedStreams : 1); ++s) {
          const Stream& stream = launch.streams[s];
          const float for_a = kWeighted ? weight_a[s].value(stream) : 1,
                      for_b = kWeighted ? weight_b[s].value(stream) : 1;
          write_mix<Vec>(launch, token, s ? stream.first_mix : 0, a, {mix.a.own * for_a, mix.a.other * for_b});
          write_mix<Vec>(launch, token, s ? stream.first_mix : 0, b, {mix.b.own * for_b, mix.b.other * for_a});
        }
      }
    } while (token < tile.tokens);
  } while ((pair += angles.fill_pairs.value) < angles.pairs);
}

// Under a norm, the channels outside the span still take their weights.
template <class Vec>
__device__ __forceinline__ void fill_outside_span(const Launch& launch, const Tile& tile, const Stream& stream) {
  const uint32_t first = launch.angles.first_thread, channels = stream.normed ? stream.other_vectors * Vec::kSize : 0;
#pragma unroll 1
  for (uint32_t i = threadIdx.x - first; i < channels; i += blockDim.x - first) {
    Weight weight;
    weight.fetch(stream, tile, stream.other_start * Vec::kSize + i);
#pragma unroll 1
    for (uint32_t token = 0; token < tile.tokens; ++token) {
      write_mix<Vec>(launch, token, stream.first_mix, 2 * launch.angles.pairs + i, {weight.value(stream), 0});
    }
  }
}

// Every thread from `angles.first_thread` on must call it. `kUsual` promises the usual source.
template <class Vec, bool kUsual, bool kWeighted, int kBatch = 1>
__device__ __forceinline__ void fill_mixes(const Launch& launch, const Tile& tile) {
  const AngleSource source = kUsual ? AngleSource::kUsual : launch.angles.source;
  if (__builtin_expect(source == AngleSource::kUsual, 1)) {
    fill_span<Vec, AngleSource::kUsual, kWeighted, kBatch>(launch, tile);
  } else if (source == AngleSource::kAnyDTypes) {
    fill_span<Vec, AngleSource::kAnyDTypes, kWeighted>(launch, tile);
  } else if (!kWeighted && source == AngleSource::kTables) {
    fill_span<Vec, AngleSource::kTables, false>(launch, tile);
  }
  const bool partial = launch.streams[0].other_vectors | launch.streams[1].other_vectors;
#pragma unroll 1
  for (int s = 0; s < (kWeighted && partial ? kNormedStreams : 0); ++s)
    fill_outside_span<Vec>(launch, tile, launch.streams[s]);
}

}  // namespace jax_rope::cuda
