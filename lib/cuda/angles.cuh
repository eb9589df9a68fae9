// Gives the cosines and sines of one pair of channels, token after token, from tables or from positions and
// frequencies. `fetch` only starts the loads and `angles_from` uses them, so that a caller can overlap several.
#pragma once

#include "cuda/scalar_loads.cuh"

namespace jax_rope::cuda {

// `kKeepInRegisters` keeps the base offsets from being recomputed. It gains a few percent in the backward pass.
template <AngleSource kSource, Trig kTrig, bool kKeepInRegisters>
class AngleReader {
  static constexpr bool kGrid = kSource == AngleSource::kGridTables;
  static constexpr bool kReadsTables = kSource == AngleSource::kTables || kSource == AngleSource::kAngleTable || kGrid;
  struct Factors {
    ScalarBits position, frequency, offset;
  };
  struct TableEntries {
    uint32_t cos_a, sin_a, cos_b, sin_b;  // Each is a `FloatBits::word`.
  };

 public:
  using Fetched = std::conditional_t<kReadsTables, TableEntries, Factors>;

  __device__ __forceinline__ AngleReader(const TiledAngles& angles, const Tile& tile, uint32_t pair, uint32_t channel)
      : angles_(angles), tile_(tile) {
    const bool per_channel = kReadsTables && angles.per_channel;
    column_a_ = per_channel ? channel : pair;
    column_b_ = per_channel ? channel + angles.pair_distance.value : pair;
    second_half_ = kGrid && channel >= angles.table_columns;
    if (second_half_) column_a_ -= angles.table_columns, column_b_ -= angles.table_columns;
    if (angles.axes) {
      // Clamped, since the axes are in device memory, where no handler can check them.
      axis_a_ = min(static_cast<uint32_t>(__ldg(angles.axes + column_a_)), angles.last_axis);
      axis_b_ = min(static_cast<uint32_t>(__ldg(angles.axes + column_b_)), angles.last_axis);
    }
    first_offset_ = tile.offset(angles.offset.stride, 0);
    first_position_ = angles.first_index + tile.offset(angles.positions.stride, 0);
    if (!kReadsTables) first_position_ += axis_a_ * angles.position_axis_stride;
    if (kKeepInRegisters) first_position_ = in_register(first_position_), first_offset_ = in_register(first_offset_);
  }

  __device__ __forceinline__ Fetched fetch(uint32_t token, Head head) const {
    if constexpr (kReadsTables) {
      return look_up(token, head);
    } else {
      return {position(token), kSource == AngleSource::kInt32 ? ScalarBits{} : frequency(token, head), offset(token)};
    }
  }

  // Call it after the first fetch, so that its wait for the frequency overlaps that for the position.
  __device__ __forceinline__ void prepare() {
    if (kSource == AngleSource::kInt32) frequency_ = FixedPointFrequency(bit_cast<float>(frequency(0, {}).low));
  }

  __device__ __forceinline__ PairAngles<float> angles_from(const Factors& factors) const {
    const auto bits = [](ScalarBits scalar) { return uint64_t{scalar.high} << 32 | scalar.low; };
    const CosSin<float> angle =
        kSource == AngleSource::kInt32
            ? frequency_.at<kTrig>(factors.position.integer(DType::kS32) + factors.offset.integer(DType::kS32))
            : cos_sin_of<float, kTrig>({bits(factors.position), angles_.positions.dtype},
                                       {bits(factors.offset), angles_.offset.dtype},
                                       {bits(factors.frequency), angles_.frequencies.dtype});
    return {angle, angle};
  }

  __device__ __forceinline__ PairAngles<float> angles_from(const TableEntries& entries) const {
    // Every row is aligned to 4 bytes, so the column alone says which half of a word holds an entry.
    const DType dtype = angles_.tables[0].cos.dtype;
    const auto a = [&](uint32_t word) { return FloatBits{word, column_a_ * size_of(dtype)}.value(dtype); };
    const auto b = [&](uint32_t word) { return FloatBits{word, column_b_ * size_of(dtype)}.value(dtype); };
    if (kSource == AngleSource::kAngleTable) return decode_pair(true, a(entries.cos_a), b(entries.cos_b));
    return {{a(entries.cos_a), a(entries.sin_a)}, {b(entries.cos_b), b(entries.sin_b)}};
  }

 private:
  __device__ __forceinline__ static DType dtype_of(const TiledView& view, DType fixed) {
    return kSource == AngleSource::kInt32 ? fixed : view.dtype;
  }

  __device__ __forceinline__ ScalarBits position(uint32_t token, uint32_t axis = 0) const {
    ScalarBits result{first_position_ + token * angles_.positions.stride.along[0] +
                      axis * angles_.position_axis_stride};
    result.fetch(angles_.positions.data, dtype_of(angles_.positions, DType::kS32), result.low);
    return result;
  }

  __device__ __forceinline__ ScalarBits frequency(uint32_t token, Head head) const {
    const TiledView& view = angles_.frequencies;
    const DType dtype = dtype_of(view, DType::kF32);
    ScalarBits result;
    result.fetch(view.data, dtype,
                 tile_.offset(view.stride, token) + view.head_offset(head) + column_a_ * size_of(dtype));
    return result;
  }

  __device__ __forceinline__ ScalarBits offset(uint32_t token) const {
    ScalarBits result;
    result.fetch(angles_.offset.data, dtype_of(angles_.offset, DType::kS32),
                 first_offset_ + token * angles_.offset.stride.along[0]);
    return result;
  }

  __device__ __forceinline__ TableEntries look_up(uint32_t token, Head head) const {
    uint32_t a = column_a_ + axis_a_ * angles_.table_axis_stride, b = column_b_ + axis_b_ * angles_.table_axis_stride;
    constexpr uint32_t kAxesAtOnce = 3;  // Each wait for a position holds up the whole block.
#pragma unroll 1
    for (uint32_t first = 0; angles_.lookup && first <= angles_.last_axis; first += kAxesAtOnce) {
      ScalarBits rows[kAxesAtOnce];
#pragma unroll
      for (uint32_t i = 0; i < kAxesAtOnce; ++i) {
        if (first + i <= angles_.last_axis) rows[i] = position(token, first + i);
      }
      if (angles_.offset.data) add_offset(rows, first, offset(token).integer(angles_.offset.dtype));
      bool inside = true;
#pragma unroll
      for (uint32_t i = 0; i < kAxesAtOnce; ++i) {
        inside &= rows[i].below(angles_.table_rows);
        const uint32_t cell = rows[i].low;
        const uint32_t row = !kGrid ? cell : second_half_ ? cell % angles_.grid_width : cell / angles_.grid_width;
        if (first + i == axis_a_) a += row * angles_.table_columns;
        if (first + i == axis_b_) b += row * angles_.table_columns;
      }
      constexpr uint32_t kNan = ~0u;  // In every dtype.
      if (kSource == AngleSource::kAngleTable && is_padding(rows[0])) return {};
      if (!inside) return {kNan, kNan, kNan, kNan};
    }
    const auto& [cos, sin] = angles_.tables[second_half_];
    const uint32_t start = tile_.offset(cos.stride, token) + cos.head_offset(head);
    a = start + a * size_of(cos.dtype), b = start + b * size_of(cos.dtype);
    const TableEntries entries{FloatBits::word_at(cos.data, a), FloatBits::word_at(sin, a),
                               FloatBits::word_at(cos.data, b), FloatBits::word_at(sin, b)};
    if (start < angles_.table_prefetch.limit) {
      a += angles_.table_prefetch.distance, b += angles_.table_prefetch.distance;
      prefetch(cos.data + a), prefetch(sin + a), prefetch(cos.data + b), prefetch(sin + b);
    }
    return entries;
  }

  // Row -1 of a table of angles reads as zeros, as in `Angles::outside_entry`.
  __device__ __forceinline__ bool is_padding(ScalarBits row) const {
    return row.integer(angles_.offset.data ? DType::kS64 : angles_.positions.dtype) == ~uint64_t{0};
  }

  template <uint32_t kCount>
  __device__ __forceinline__ void add_offset(ScalarBits (&rows)[kCount], uint32_t first_axis, uint64_t by) const {
#pragma unroll
    for (uint32_t i = 0; i < kCount; ++i) {
      const uint64_t row = rows[i].integer(angles_.positions.dtype) + by;
      if (first_axis + i <= angles_.last_axis) rows[i] = {static_cast<uint32_t>(row), static_cast<uint32_t>(row >> 32)};
    }
  }

  const TiledAngles& angles_;
  const Tile& tile_;
  uint32_t column_a_, column_b_, axis_a_ = 0, axis_b_ = 0;
  // The offsets of the tile's first token. With no tables, `first_position_` is that on `axis_a_`.
  uint32_t first_position_, first_offset_;
  bool second_half_;
  FixedPointFrequency frequency_;
};

}  // namespace jax_rope::cuda
