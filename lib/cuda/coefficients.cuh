// Computes a tile's angles once, and keeps them in shared memory as `Coefficients` for each channel. They come in rows:
// one for each token or, where heads have their own angles, one for each token and head. A folded norm's weight is
// multiplied into them here, which spares each head that work.
#pragma once

#include "cuda/angles.cuh"

namespace jax_rope::cuda {

// Within a row, channels are counted from the start of the span, and those outside it follow.
template <class Vec>
__device__ __forceinline__ char* coefficients_of(const Launch& launch, uint32_t row, uint32_t vector) {
  return reinterpret_cast<char*>(shared_memory) + (row * launch.row_vectors + vector) * coefficient_bytes(Vec::kSize);
}

__device__ __forceinline__ uint32_t coefficient_row(const Launch& launch, uint32_t token, Head head) {
  const uint32_t heads = launch.angles.heads.value;
  return heads == 1 ? token : token * heads + head.number;
}

// The coefficients for one `Word` of each of a lane's two vectors.
template <int kSize>
struct WordCoefficients {
  float4 for_a, for_b;

  // `first` points to the coefficients of the lane's first vector.
  __device__ __forceinline__ WordCoefficients(const char* first, const Lane& lane, int w)
      : for_a(reinterpret_cast<const float4*>(first)[w]),
        for_b(reinterpret_cast<const float4*>(first + (lane.b - lane.a) * coefficient_bytes(kSize))[w]) {}

  template <bool kInterleaved, bool kTransposed = false>
  __device__ __forceinline__ void apply(float2& a, float2& b) const {
    const auto rotate = [](PairCoefficients<float> pair, float& first, float& second) {
      if (kTransposed) pair = pair.transposed();
      const float result = pair.a(first, second);
      second = pair.b(second, first), first = result;
    };
    const Coefficients<float> a_x{for_a.x, for_a.y}, a_y{for_a.z, for_a.w}, b_x{for_b.x, for_b.y},
        b_y{for_b.z, for_b.w};
    if (kInterleaved) rotate({a_x, a_y}, a.x, a.y), rotate({b_x, b_y}, b.x, b.y);
    if (!kInterleaved) rotate({a_x, b_x}, a.x, b.x), rotate({a_y, b_y}, a.y, b.y);
  }
};

// Goes word by word, so that few coefficients are in registers at a time.
template <bool kTransposed = false, int kSize>
__device__ __forceinline__ void rotate(const Launch& launch, const char* first, const Lane& lane,
                                       FloatFragment<kSize>& head) {
  const auto run = [&](auto interleaved) {
#pragma unroll
    for (int w = 0; w < kSize / 2; ++w) {
      WordCoefficients<kSize>(first, lane, w)
          .template apply<decltype(interleaved)::value, kTransposed>(head.a[w], head.b[w]);
    }
  };
  launch.angles.pair_distance.value == 1 ? run(std::true_type{}) : run(std::false_type{});
}

// The shared-memory address of a channel's coefficients in the first row.
template <class Vec>
__device__ __forceinline__ uint32_t address_of_channel(const Launch& launch, uint32_t channel) {
  return __cvta_generic_to_shared(coefficients_of<Vec>(launch, 0, channel / Vec::kSize)) +
         channel % Vec::kSize * sizeof(float2);
}

template <class Vec>
__device__ __forceinline__ void write_coefficients(const Launch& launch, uint32_t address, uint32_t row,
                                                   uint32_t first_vector, float2 value) {
  *static_cast<float2*>(__cvta_shared_to_generic(address + (row * launch.row_vectors + first_vector) *
                                                               coefficient_bytes(Vec::kSize))) = value;
}

// A thread takes `kBatch` rows at a time, and so waits for their loads only once.
template <class Vec, AngleSource kSource, Features kFeatures, int kBatch>
__device__ __forceinline__ void fill_span(const Launch& launch, const Tile& tile) {
  constexpr bool kFolds = kFeatures & kFoldedNorm, kByHead = kFeatures & kHeadAngles && kSource != AngleSource::kInt32;
  const TiledAngles& angles = launch.angles;
  const uint32_t rows = kByHead ? tile.tokens * angles.heads.value : tile.tokens;
  uint32_t first_row = threadIdx.x - angles.first_thread, pair = angles.fill_pairs.divmod(first_row);
  if (first_row >= min(angles.fill_rows, rows)) return;
#pragma unroll 1
  do {
    const uint32_t distance = angles.pair_distance.value, a = pair + angles.pair_distance.divide(pair) * distance,
                   b = a + distance;
    using Reader = AngleReader<kSource, size_of(Vec::kDType) == 2 ? Trig::kHardware : Trig::kSeries, (kBatch > 1)>;
    Reader reader(angles, tile, pair, a);
    typename Reader::Fetched fetched[kBatch];
    const auto fetch = [&](uint32_t row) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        uint32_t token = i ? min(row + i * angles.fill_rows, rows - 1) : row;
        const uint32_t head = kByHead ? angles.heads.divmod(token) : 0;
        fetched[i] = reader.fetch(token, {head, kByHead ? angles.heads_in_group.divide(head) : 0});
      }
    };
    // Fetching here starts every load before the first wait. The other sources' code is too large to inline twice.
    constexpr bool kEarly = kSource == AngleSource::kInt32;
    if (kEarly) fetch(first_row);
    Weight weight_a[kMaxFoldedJobs], weight_b[kMaxFoldedJobs];
#pragma unroll
    for (int j = 0; kFolds && j < kMaxFoldedJobs; ++j) {
      const TiledJob& job = launch.jobs[j];
      weight_a[j].fetch(job.norm, tile, job.span_start * Vec::kSize + a);
      weight_b[j].fetch(job.norm, tile, job.span_start * Vec::kSize + b);
    }
    reader.prepare();
    uint32_t to_a = address_of_channel<Vec>(launch, a), to_b = address_of_channel<Vec>(launch, b);
    if (kBatch > 1) to_a = in_register(to_a), to_b = in_register(to_b);
#pragma unroll 1
    for (uint32_t row = first_row;;) {
      if (!kEarly) fetch(row);
#pragma unroll
      for (int i = 0; i < kBatch; ++i, row += angles.fill_rows) {
        if (i && row >= rows) continue;
        const PairAngles<float> found = reader.angles_from(fetched[i]);
        const PairCoefficients<float> unweighted = pair_coefficients(found.a, found.b, angles.scale, angles.transposed);
#pragma unroll
        for (int j = 0; j < (kFolds ? kMaxFoldedJobs : 1); ++j) {
          const TiledJob& job = launch.jobs[j];
          const float for_a = kFolds ? weight_a[j].value(job.norm) : 1,
                      for_b = kFolds ? weight_b[j].value(job.norm) : 1;
          const uint32_t first = j ? job.first_coefficient : 0;
          write_coefficients<Vec>(launch, to_a, row, first, {unweighted.a.own * for_a, unweighted.a.other * for_b});
          write_coefficients<Vec>(launch, to_b, row, first, {unweighted.b.own * for_b, unweighted.b.other * for_a});
        }
      }
      if (row >= rows) break;
      if (kEarly) fetch(row);
    }
  } while ((pair += angles.fill_pairs.value) < angles.pairs);
}

// The channels outside the span still take their folded weights.
template <class Vec>
__device__ __forceinline__ void fill_outside_span(const Launch& launch, const Tile& tile, const TiledJob& job) {
  const uint32_t first = launch.angles.first_thread, channels = job.norm.width ? job.rest_vectors * Vec::kSize : 0;
#pragma unroll 1
  for (uint32_t i = threadIdx.x - first; i < channels; i += blockDim.x - first) {
    Weight weight;
    weight.fetch(job.norm, tile, job.rest_start * Vec::kSize + i);
#pragma unroll 1
    for (uint32_t token = 0; token < tile.tokens; ++token) {
      write_coefficients<Vec>(launch, address_of_channel<Vec>(launch, 2 * launch.angles.pairs + i), token,
                              job.first_coefficient, {weight.value(job.norm), 0});
    }
  }
}

// Every thread from `angles.first_thread` on must call it.
template <class Vec, Features kFeatures, int kBatch = 1>
__device__ __forceinline__ void fill_coefficients(const Launch& launch, const Tile& tile) {
  const AngleSource source = kFeatures & kAnyAngles ? launch.angles.source : AngleSource::kInt32;
  if (__builtin_expect(source == AngleSource::kInt32, 1)) {
    fill_span<Vec, AngleSource::kInt32, kFeatures, kBatch>(launch, tile);
  } else if (source == AngleSource::kAnyDType) {
    fill_span<Vec, AngleSource::kAnyDType, kFeatures, 1>(launch, tile);
  } else if (source == AngleSource::kTables) {
    fill_span<Vec, AngleSource::kTables, kFeatures, kBatch>(launch, tile);
  } else if constexpr (kFeatures & kAngleOrGridTables) {
    if (source == AngleSource::kAngleTable) fill_span<Vec, AngleSource::kAngleTable, kFeatures, 1>(launch, tile);
    if (source == AngleSource::kGridTables) fill_span<Vec, AngleSource::kGridTables, kFeatures, 1>(launch, tile);
  }
  const bool partial = launch.jobs[0].rest_vectors | launch.jobs[1].rest_vectors;
#pragma unroll 1
  for (int j = 0; j < (kFeatures & kFoldedNorm && partial ? kMaxFoldedJobs : 0); ++j)
    fill_outside_span<Vec>(launch, tile, launch.jobs[j]);
}

}  // namespace jax_rope::cuda
