#include "ffi/slice_reader.h"

#include "math/norm_math.h"

namespace jax_rope {
namespace {

const DTypes kIntegers = {DType::kS32, DType::kU32, DType::kS64};
const DTypes kNumbers = {DType::kS32, DType::kU32, DType::kS64, DType::kF32, DType::kF64};

class SliceReader {
 public:
  SliceReader(const Call& call, const RotateSpec& spec, const SliceSpec& slice, const SlicePlace& place)
      : call_(call),
        rotation_(spec.rotation),
        widened_(spec.widened),
        slice_(slice),
        place_(place),
        source_(call.arg(slice.source.buffer, "x", kFloats)) {
    require(source_.rank() >= kRank && source_.rank() < 64 && source_.size(kPositionAxis) == 1, source_,
            " must be [..., 1, row, row, row, heads, width]");
    const int64_t width = slice.width == kAbsent ? source_.size(kLast) : slice.width;
    require(width >= 0 && width <= kWidestHead, source_, " is too wide");
    job_.width = static_cast<int32_t>(width);
    job_.angles.positions.dtype = DType::kS64;  // That of the sequence index.
    dimensions_.resize(source_.rank() - 1);
    for (int d = 0; d <= inner(); ++d) {
      dimensions_[d].size = d == inner() ? slice.heads : source_.size(d);
      require(dimensions_[d].size <= INT32_MAX, source_, " has a dimension beyond int32");
    }
  }

  StridedSlice read() {
    slice_.cache ? read_cache(*slice_.cache) : read_target();
    attach_heads(kSource, source_, slice_.source);
    require(source_.empty() || dimensions_[groups()].size * slice_.heads <= INT32_MAX, source_, " has too many heads");
    if (slice_.rotates && rotation_.dim) read_span();
    if (slice_.norm) read_norm(*slice_.norm);
    job_.multiplier.constant = slice_.constant_multiplier;
    if (slice_.multiplier != kAbsent) attach_parameter(kMultiplier, slice_.multiplier, "the multiplier", kFloats, 1);
    return {job_, std::move(dimensions_)};
  }

 private:
  int dim(int axis) const { return source_.rank() + axis; }
  int row(int64_t number) const { return dim(kFirstRow) + static_cast<int>(number); }
  int sequence() const { return row(rotation_.sequence_row); }
  int groups() const { return row(rotation_.head_row); }
  int batch() const { return row(3 - rotation_.sequence_row - rotation_.head_row); }
  int inner() const { return dim(kInner); }
  uint64_t bit(int axis) const { return uint64_t{1} << dim(axis); }
  DType compute_dtype() const { return source_.dtype == DType::kF64 ? DType::kF64 : DType::kF32; }

  bool is_widened(size_t buffer, int d) const { return widened_.size() && widened_[buffer] >> d & 1; }

  void point(Role role, const Buffer& buffer) {
    view_of(job_, role).data = buffer.data;
    view_of(job_, role).dtype = buffer.dtype;
  }

  void attach(Role role, const Buffer& buffer, int64_t last, bool may_be_wider = false) {
    require(buffer.rank() == source_.rank() && (may_be_wider || buffer.size(kLast) == last), buffer,
            " must have the rank of ", source_, " and end in ", last);
    point(role, buffer);
  }

  void set_stride(Role role, int d, int64_t bytes) {
    dimensions_[d].stride[role] = dimensions_[d].size == 1 ? 0 : bytes;
  }

  // Steps along dimension `d` of the buffer, if it has one entry for each of the slice's or of the joined sequence.
  bool follow(Role role, const Buffer& buffer, int d) {
    const int64_t spare = buffer.size(d) - dimensions_[d].size;
    set_stride(role, d, buffer.stride(d));
    if (spare == 0) return true;
    if (!place_.joined || d != sequence() || spare < place_.first_token) return false;
    view_of(job_, role).data += place_.first_token * buffer.stride(d);
    return true;
  }

  // For a buffer with channels for every token and head.
  void attach_heads(Role role, const Buffer& buffer, const Window& window) {
    attach(role, buffer, job_.width, role == kSource);
    const int64_t first = window.first_head, held = buffer.size(kInner);
    require(first >= 0 && first < held && slice_.heads >= 1 && window.head_step >= 1 && window.head_step <= held &&
                slice_.heads - 1 <= (held - 1 - first) / window.head_step,
            buffer, " does not have ", slice_.heads, " heads from head ", first);
    require(window.first_channel >= 0 && window.first_channel <= buffer.size(kLast) - job_.width, buffer,
            " does not have ", job_.width, " channels from channel ", window.first_channel);
    for (int d = 0; d < inner(); ++d) require(follow(role, buffer, d), buffer, " does not match ", source_);
    set_stride(role, inner(), window.head_step * buffer.stride(kInner));
    if (!buffer.empty())
      view_of(job_, role).data += first * buffer.stride(kInner) + window.first_channel * buffer.stride(kLast);
  }

  // For an operand that may be shared along any dimension. The caller deals with `free_dims`.
  Buffer attach_parameter(Role role, int64_t number, const char* name, DTypes dtypes, int64_t last,
                          uint64_t free_dims = 0) {
    const Buffer buffer = call_.arg(number, name, dtypes);
    attach(role, buffer, last);
    require(!buffer.empty() || source_.empty(), buffer, " is empty");
    for (int d = 0; d <= inner(); ++d) {
      if (free_dims >> d & 1 || buffer.size(d) == 1 || is_widened(number, d)) continue;
      require(follow(role, buffer, d), buffer, " does not broadcast to ", source_);
    }
    require(role < kHeadRoles || !varies_by_head(role), buffer, " must not vary by head");
    return buffer;
  }

  bool varies_by_head(Role role) const {
    return dimensions_[groups()].stride[role] || dimensions_[inner()].stride[role];
  }

  void read_target() {
    const Buffer target = call_.result(slice_.target.buffer, "the result", {source_.dtype});
    if (place_.joined && target.rank() == source_.rank()) {
      dimensions_[sequence()].size = std::min(source_.size(sequence()), target.size(sequence()));
    }
    attach_heads(kTarget, target, slice_.target);
  }

  void read_cache(const CacheSpec& spec) {
    require(!slice_.norm || slice_.norm->input == kAbsent, "a cache write is a forward pass");
    require(slice_.target.first_head == 0 && slice_.target.head_step == 1 && slice_.target.first_channel == 0,
            "a cache is written whole heads at a time");
    CacheWrite& cache = job_.cache;
    const Buffer values = call_.result(slice_.target.buffer, "the cache", kStorable);
    cache.strides = attach_cache(kTarget, values, spec, job_.width);
    const auto size = [&](char letter) {
      const size_t at = spec.layout.find(letter);
      return at == spec.layout.npos ? 1 : values.size(dim(kPositionAxis) + static_cast<int>(at));
    };
    cache.layers = size('l'), cache.rows = size('p') * size('s');
    attach_parameter(kCacheIndex, spec.index, "the cache index", kIntegers, 1);
    if (spec.layer != kAbsent) attach_parameter(kCacheLayer, spec.layer, "the layer", kIntegers, 1);
    if (spec.consecutive) set_stride(kCacheStep, sequence(), 1);

    const int scales = (spec.fixed_scale != kAbsent) + (spec.scales != kAbsent);
    require(scales <= (size_of(values.dtype) == 1), "only a float8 or int8 cache takes a scale, and only one");
    if (spec.fixed_scale != kAbsent)
      attach_parameter(kCacheScale, spec.fixed_scale, "the cache scale", {DType::kF32}, 1);
    if ((cache.writes_scale = spec.scales != kAbsent)) {
      const Buffer buffer = call_.result(spec.scales, "the cache's scales", kFloats);
      cache.scale_strides = attach_cache(kCacheScale, buffer, spec, 1);
      for (int d = 0; d < values.rank() - 1; ++d)
        require(buffer.size(d) == values.size(d), buffer, " does not match ", values);
    }
    const auto is_even = [&](const CacheStrides& by) { return by.page == size('s') * by.row; };
    if (size('p') > 1 && !(is_even(cache.strides) && is_even(cache.scale_strides))) cache.page_size = size('s');
  }

  CacheStrides attach_cache(Role role, const Buffer& buffer, const CacheSpec& spec, int64_t width) {
    const std::string_view layout = spec.layout;
    const int mapped = dim(kPositionAxis);
    const auto has = [&](char letter) { return layout.find(letter) != layout.npos; };
    const int64_t heads = dimensions_[groups()].size * slice_.heads;
    bool fits = buffer.rank() == mapped + static_cast<int64_t>(layout.size()) && has('s') && layout.back() == 'd' &&
                (has('h') || heads == 1) && (has('2') || spec.member == 0) && has('l') == (spec.layer != kAbsent);
    point(role, buffer);
    CacheStrides strides;
    for (int d = 0; fits && d < buffer.rank(); ++d) {
      const char letter = d < mapped ? 0 : layout[d - mapped];
      const int64_t size = buffer.size(d), stride = buffer.stride(d);
      const auto runs_along = [&](int own) { return set_stride(role, own, stride), size == dimensions_[own].size; };
      if (letter == 0) fits = runs_along(d);
      if (letter == 'b') fits = runs_along(batch());
      if (letter == 'g') fits = runs_along(groups());
      if (letter == 'h') fits = runs_along(inner());
      if (letter == 'h' && !has('g')) fits = size == heads, set_stride(role, groups(), slice_.heads * stride);
      if (letter == '1') fits = size == 1;
      if (letter == 'd') fits = size == width;
      if (letter == '2') fits = spec.member >= 0 && spec.member < size;
      if (letter == '2' && fits) view_of(job_, role).data += spec.member * stride;
      if (letter == 'l') strides.layer = stride;
      if (letter == 'p') strides.page = stride;
      if (letter == 's') strides.row = stride;
      if (letter) fits &= layout.find(letter) == static_cast<size_t>(d - mapped);
    }
    require(fits, buffer, " in layout '", layout, "' does not match ", source_);
    return strides;
  }

  void read_span() {
    require(rotation_.dim <= job_.width, "a span of dim=", rotation_.dim, " does not fit ", source_);
    const auto span = static_cast<int32_t>(rotation_.dim);
    job_.span = {slice_.span_at_back ? job_.width - span : 0, span, static_cast<int32_t>(rotation_.pair_distance)};
    Angles& angles = job_.angles;
    angles.scale = rotation_.scale, angles.transposed = rotation_.transposed;
    angles.per_channel = rotation_.per_channel, angles.lookup = rotation_.lookup;
    angles.columns = angles.per_channel && !rotation_.grid_width ? span : span / 2;
    rotation_.frequencies == kAbsent ? read_tables() : read_frequencies();
    if (rotation_.grid_width || rotation_.column_cos != kAbsent || rotation_.column_sin != kAbsent) read_grid();
    if (rotation_.axes == kAbsent)
      return require(angles.axis_count == 1, "several position axes need the operand axes");
    const Buffer axes = call_.arg(rotation_.axes, "axes", {DType::kS32});
    require(axes.rank() > 0 && axes.size(kLast) == angles.columns && !axes.empty(), axes, " must end in ",
            angles.columns);
    angles.axes = reinterpret_cast<const int32_t*>(axes.data);
  }

  // Returns the number of position axes.
  int32_t read_positions(DTypes dtypes) {
    if (rotation_.offset != kAbsent) attach_parameter(kOffset, rotation_.offset, "offset", dtypes, 1);
    if (rotation_.positions == kAbsent) {
      job_.angles.first_index = static_cast<int32_t>(place_.first_token);
      set_stride(kSequenceIndex, sequence(), 1);
      return 1;
    }
    const Buffer positions =
        attach_parameter(kPositions, rotation_.positions, "positions", dtypes, 1, bit(kPositionAxis));
    require(positions.size(kPositionAxis) <= INT32_MAX, positions, " has too many axes");
    job_.angles.position_axis_stride = positions.size(kPositionAxis) == 1 ? 0 : positions.stride(kPositionAxis);
    return static_cast<int32_t>(positions.size(kPositionAxis));
  }

  void read_frequencies() {
    require(rotation_.cos == kAbsent && rotation_.sin == kAbsent && !rotation_.per_channel && !rotation_.lookup &&
                !read_entries(),
            "frequencies exclude tables and their options");
    attach_parameter(kFrequencies, rotation_.frequencies, "inv_freq", kWideFloats, job_.angles.columns);
    job_.angles.axis_count = read_positions(kNumbers);
  }

  // Returns whether one table stands for both.
  bool read_entries() {
    if (!rotation_.holds_angles && !rotation_.holds_cos_then_sin) return false;
    require(rotation_.holds_angles != rotation_.holds_cos_then_sin && rotation_.per_channel &&
                rotation_.sin == kAbsent && rotation_.axes == kAbsent,
            "one table holds one kind of entry for each channel, and excludes sin and axes");
    job_.angles.entries = rotation_.holds_angles ? Entries::kAngles : Entries::kCosThenSin;
    return true;
  }

  void read_tables() {
    Angles& angles = job_.angles;
    require(angles.lookup || (rotation_.positions == kAbsent && rotation_.offset == kAbsent),
            "tables take an offset or positions only with lookup");
    const uint64_t free_dims = bit(kPositionAxis) | (angles.lookup ? bit(kInner) : 0);
    const Buffer cos = attach_parameter(kCos, rotation_.cos, "cos", kFloats, angles.columns, free_dims);
    const Buffer sin = attach_parameter(kSin, read_entries() ? rotation_.cos : rotation_.sin, "sin", kFloats,
                                        angles.columns, free_dims);
    const auto step = [](const Buffer& table) {
      return table.size(kPositionAxis) == 1 ? 0 : table.stride(kPositionAxis) / size_of(table.dtype);
    };
    require(cos.size(kPositionAxis) == sin.size(kPositionAxis) && step(cos) == step(sin) &&
                (!angles.lookup || cos.size(kInner) == sin.size(kInner)),
            cos, " does not match ", sin);
    require(cos.size(kPositionAxis) <= INT32_MAX, cos, " has too many axes");
    angles.axis_count = static_cast<int32_t>(cos.size(kPositionAxis));
    angles.table_axis_stride = step(cos);
    if (!angles.lookup) return;
    require(cos.is_in_order() && sin.is_in_order(), "tables that are looked up take no order");
    angles.table_rows = cos.size(kInner);
    const int32_t position_axes = read_positions(kIntegers);
    require(position_axes == 1 || position_axes == angles.axis_count, "positions and ", cos, " differ in their axes");
  }

  void read_grid() {
    Angles& angles = job_.angles;
    require(angles.lookup && angles.per_channel && angles.entries == Entries::kApart && rotation_.axes == kAbsent &&
                angles.columns % (2 * rotation_.pair_distance) == 0,
            "a grid's tables are looked up, have a column for each channel of whole pairs, and exclude axes");
    require(rotation_.grid_width > 0 && rotation_.grid_width <= INT32_MAX &&
                angles.table_rows <= INT64_MAX / rotation_.grid_width,
            "grid_width must be positive and within int32, got ", rotation_.grid_width);
    const auto read = [&](Role role, int64_t number, const char* name, const HeadView& by_row) {
      const Buffer table = attach_parameter(role, number, name, {by_row.dtype}, angles.columns, bit(kInner));
      require(table.is_in_order() && table.size(kInner) >= rotation_.grid_width && !varies_by_head(role), table,
              " must have a row for each of the grid's ", rotation_.grid_width, " columns, which all heads share");
    };
    read(kColumnCos, rotation_.column_cos, "column_cos", angles.cos);
    read(kColumnSin, rotation_.column_sin, "column_sin", angles.sin);
    angles.grid_width = static_cast<int32_t>(rotation_.grid_width);
    angles.table_rows *= angles.grid_width;
  }

  void read_norm(const NormSpec& spec) {
    Norm& norm = job_.norm;
    require(spec.width == kAbsent ||
                (spec.width == job_.span.start && spec.width > 0 && !spec.after_rope && spec.input == kAbsent),
            "a norm over part of a head is a forward pass over all that comes before the span");
    norm.width = spec.width == kAbsent ? job_.width : job_.span.start;
    norm.centered = spec.centered, norm.all_heads = spec.all_heads, norm.after_rope = spec.after_rope;
    norm.eps = spec.eps, norm.weight_offset = spec.weight_offset;
    if (spec.weight != kAbsent) attach_parameter(kWeight, spec.weight, "the weight", kFloats, norm.width);
    if (spec.bias != kAbsent) attach_parameter(kBias, spec.bias, "the bias", kFloats, norm.width);
    for (const int d : {batch(), sequence()}) {
      require(!dimensions_[d].stride[kWeight] && !dimensions_[d].stride[kBias],
              "a weight or bias may vary by head and along vmap dimensions only");
    }
    if (spec.moments != kAbsent)
      attach_parameter(kGivenMoments, spec.moments, "the moments", {compute_dtype()}, kMoments);

    const bool backward = spec.input != kAbsent;
    require((spec.weight_sums != kAbsent) == (backward && spec.weight != kAbsent) &&
                (spec.bias_sums != kAbsent) == (backward && spec.bias != kAbsent),
            "a gradient goes with its weight or bias and a norm input");
    if (!backward) return;
    attach_heads(kInput, call_.arg(spec.input, "the norm's input", {source_.dtype}), slice_.target);
    if (spec.weight_sums != kAbsent) read_sums(kWeightSums, spec.weight_sums, "the weight's gradient");
    if (spec.bias_sums != kAbsent) read_sums(kBiasSums, spec.bias_sums, "the bias's gradient");
  }

  void read_sums(Role role, int64_t number, const char* name) {
    const Buffer sums = call_.result(number, name, {compute_dtype()});
    const bool by_inner_head = sums.rank() > 0 && sums.size(kLast) != job_.width;
    attach(role, sums, job_.width * (by_inner_head ? slice_.heads : 1));
    require(!sums.empty() && !source_.empty() && sums.size(kInner) % place_.shares == 0, name,
            " needs tokens and slots");
    const int64_t own_slots = sums.size(kInner) / place_.shares;
    view_of(job_, role).data += place_.share * own_slots * sums.stride(kInner);
    set_stride(role, inner(), by_inner_head ? job_.width * size_of(sums.dtype) : 0);

    Slots slots;
    int slot_dims = 0;
    int64_t count = 1;
    for (int d = 0; d <= inner(); ++d) {
      if (d == inner() || (d >= dim(kFirstRow) && (sums.size(d) == 1 || is_widened(call_.args.size() + number, d)))) {
        const int64_t size = d == inner() ? own_slots : sums.size(d);
        require((count *= size) <= INT32_MAX, sums, " has too many slots");
        slots.extent[slot_dims] = static_cast<int32_t>(size);
        slots.places.stride[slot_dims++] = sums.stride(d);
      } else {
        require(sums.size(d) == dimensions_[d].size, sums, " does not match ", source_);
        set_stride(role, d, sums.stride(d));
      }
    }
    check_sums(role, sums, slots);
    job_.backward.slots = slots;
  }

  void check_sums(Role role, const Buffer& sums, const Slots& slots) const {
    const auto varies = [&](int d) { return dimensions_[d].stride[role] != 0; };
    const bool both = role == kBiasSums && job_.backward.weight_sums;
    require(!both || memcmp(slots.extent, job_.backward.slots.extent, sizeof(slots.extent)) == 0, sums,
            " does not match the weight's");
    for (int d = 0; d <= inner(); ++d) {
      const auto& stride = dimensions_[d].stride;
      require(varies(d) || !(stride[kWeight] || stride[kBias]), sums, " must vary wherever a weight or bias does");
      require(!both || stride[kWeightSums] == stride[kBiasSums], sums, " does not match the weight's");
    }
    require(!varies(inner()) || varies(groups()) || dimensions_[groups()].size == 1, sums, " must vary by group too");
  }

  const Call& call_;
  const RotationSpec& rotation_;
  const Integers widened_;
  const SliceSpec& slice_;
  const SlicePlace& place_;
  const Buffer source_;
  std::vector<Dimension> dimensions_;
  Job job_;
};

}  // namespace

StridedSlice read_slice(const Call& call, const RotateSpec& spec, const SliceSpec& slice, const SlicePlace& place) {
  return SliceReader(call, spec, slice, place).read();
}

}  // namespace jax_rope
