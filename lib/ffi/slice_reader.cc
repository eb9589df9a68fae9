// Checks each buffer of one slice against its source, so that no kernel reaches outside one, and collects the strides.
#include "ffi/call_spec.h"
#include "math/norm_math.h"

namespace jax_rope {
namespace {

// Only these may differ between heads.
constexpr Fields kByHead = set_of({kFrequencies, kCos, kSin, kWeight, kBias, kCacheScale});

class SliceReader {
 public:
  SliceReader(const Call& call, const CallSpec& spec, const SliceSpec& slice, const SliceContext& context)
      : call_(call),
        spec_(spec),
        slice_(slice),
        context_(context),
        source_(call.arg(slice.buffers[kSource], "x", kFloats)),
        heads_(slice.has(kMatmulWeight)
                   ? call.arg(slice.buffers[kMatmulWeight], "the weight", {source_.dtype}, Order::kAny)
                   : source_),
        job_(slice.job) {
    require(source_.rank() >= kRank && source_.rank() < 64 && source_.size(kAxesDim) == 1, source_,
            " must be [..., 1, row, row, row, heads, width]");
    require(heads_.rank() == source_.rank(), heads_, " must have the rank of ", source_);
    const int64_t width = slice.width == kAbsent ? heads_.size(kLastDim) : slice.width;
    require(width >= 0 && width <= kMaxHeadDim, source_, " is too wide");
    job_.width = static_cast<int32_t>(width);
    dimensions_.resize(source_.rank() - 1);
    for (int d = 0; d <= inner(); ++d) {
      dimensions_[d].size = d == inner() ? slice.heads : (d == groups() ? heads_ : source_).size(d);
      require(dimensions_[d].size <= INT32_MAX, source_, " has a dimension beyond int32");
    }
  }

  StridedSlice read() {
    slice_.cache ? read_cache(*slice_.cache) : read_target();
    slice_.has(kMatmulWeight) ? read_matmul() : attach_heads(kSource, source_, slice_.source);
    require(source_.empty() || dimensions_[groups()].size * slice_.heads <= INT32_MAX, source_, " has too many heads");
    // The parameters' sizes follow from the span and the norm's width, so those come first.
    rotates() ? read_span() : void(job_.angles = {});
    if (job_.norm.width) read_norm_width();
    attach_parameters();
    if (rotates()) read_angles();
    if (slice_.job.norm.width) read_norm();
    return {job_, std::move(dimensions_)};
  }

 private:
  int dim(int axis) const { return source_.rank() + axis; }
  int row(int64_t number) const { return dim(kLayoutDims) + static_cast<int>(number); }
  int sequence() const { return row(spec_.sequence_dim); }
  int groups() const { return row(spec_.group_dim); }
  int batch() const { return row(3 - spec_.sequence_dim - spec_.group_dim); }
  int inner() const { return dim(kHeadsDim); }
  uint64_t bit(int axis) const { return uint64_t{1} << dim(axis); }
  DType compute_dtype() const { return source_.dtype == DType::kF64 ? DType::kF64 : DType::kF32; }

  bool rotates() const { return slice_.rotates && spec_.dim; }

  bool is_broadcast(size_t buffer, int d) const {
    return spec_.broadcast_dims.size() && spec_.broadcast_dims[buffer] >> d & 1;
  }

  void set_data(Field view, const Buffer& buffer) {
    view_of(job_, view).data = buffer.data;
    view_of(job_, view).dtype = buffer.dtype;
  }

  void attach(Field view, const Buffer& buffer, int64_t last, bool may_be_wider = false) {
    require(buffer.rank() == source_.rank() && (may_be_wider || buffer.size(kLastDim) == last), buffer,
            " must have the rank of ", source_, " and end in ", last);
    set_data(view, buffer);
  }

  void set_stride(Field view, int d, int64_t bytes) {
    dimensions_[d].stride[view] = dimensions_[d].size == 1 ? 0 : bytes;
  }

  // Takes the stride of dimension `d`, and returns whether its size is the slice's, or covers the joined sequence.
  bool match_dimension(Field view, const Buffer& buffer, int d) {
    const int64_t spare = buffer.size(d) - dimensions_[d].size;
    set_stride(view, d, buffer.stride(d));
    if (spare == 0) return true;
    if (!context_.joined || d != sequence() || spare < context_.first_token) return false;
    view_of(job_, view).data += context_.first_token * buffer.stride(d);
    return true;
  }

  // For a buffer with channels for every head. It may have size 1 along `shared_dims`, and any size along `free_dims`.
  void attach_heads(Field view, const Buffer& buffer, const HeadRange& range, uint64_t shared_dims = 0,
                    uint64_t free_dims = 0) {
    attach(view, buffer, job_.width, view == kSource);
    const int64_t first = range.first_head, held = buffer.size(kHeadsDim);
    require(first >= 0 && first < held && slice_.heads >= 1 && range.head_step >= 1 && range.head_step <= held &&
                slice_.heads - 1 <= (held - 1 - first) / range.head_step,
            buffer, " does not have ", slice_.heads, " heads from head ", first);
    require(range.first_channel >= 0 && range.first_channel <= buffer.size(kLastDim) - job_.width, buffer,
            " does not have ", job_.width, " channels from channel ", range.first_channel);
    for (int d = 0; d < inner(); ++d) {
      if (free_dims >> d & 1 || (shared_dims >> d & 1 && buffer.size(d) == 1)) continue;
      require(match_dimension(view, buffer, d), buffer, " does not match ", source_);
    }
    set_stride(view, inner(), range.head_step * buffer.stride(kHeadsDim));
    if (!buffer.empty())
      view_of(job_, view).data += first * buffer.stride(kHeadsDim) + range.first_channel * buffer.stride(kLastDim);
  }

  // Positions and tables have dimensions that are not the slice's: one for the position axes, and one for rows.
  uint64_t own_dims(Field view) const {
    const bool is_table = contains(set_of({kCos, kSin, kColumnCos, kColumnSin}), view);
    const bool has_axes = contains(set_of({kPositions, kCos, kSin}), view);
    return (has_axes ? bit(kAxesDim) : 0) | (is_table && job_.angles.lookup ? bit(kHeadsDim) : 0);
  }

  void attach_parameter(Field view, int64_t number, DTypes dtypes, int64_t last) {
    if (number == kAbsent || (contains(kAngleViews, view) && !rotates())) return;
    const Buffer buffer = call_.arg(number, kFieldNames[view], dtypes);
    attach(view, buffer, last);
    require(!buffer.empty() || source_.empty(), buffer, " is empty");
    for (int d = 0; d <= inner(); ++d) {
      if (own_dims(view) >> d & 1 || buffer.size(d) == 1 || is_broadcast(number, d)) continue;
      require(match_dimension(view, buffer, d), buffer, " does not broadcast to ", source_);
    }
    require(contains(kByHead, view) || !varies_by_head(view), buffer, " must not vary by head");
  }

  void attach_parameters() {
    const Job& job = job_;
#define X(field, member, section, key, dtypes, last) attach_parameter(field, slice_.buffers[field], dtypes, last);
    JAX_ROPE_PARAMETERS(X)
#undef X
  }

  // A parameter that must be present, in one of these dtypes.
  Buffer parameter(Field view, DTypes dtypes) const {
    return call_.arg(slice_.buffers[view], kFieldNames[view], dtypes);
  }

  bool varies_by_head(Field view) const {
    return dimensions_[groups()].stride[view] || dimensions_[inner()].stride[view];
  }

  void read_target() {
    const Buffer target = call_.result(slice_.buffers[kTarget], "the result", {source_.dtype});
    if (context_.joined && target.rank() == source_.rank()) {
      dimensions_[sequence()].size = std::min(source_.size(sequence()), target.size(sequence()));
    }
    attach_heads(kTarget, target, slice_.target);
  }

  void read_cache(const CacheSpec& spec) {
    require(!slice_.has(kNormInput), "a cache write is a forward pass");
    require(slice_.target.first_head == 0 && slice_.target.head_step == 1 && slice_.target.first_channel == 0,
            "a cache is written whole heads at a time");
    CacheWrite& cache = job_.cache;
    const Buffer values = call_.result(slice_.buffers[kTarget], "the cache", kResultDTypes);
    cache.strides = attach_cache(kTarget, values, spec, job_.width);
    const auto size = [&](char letter) {
      const size_t at = spec.layout.find(letter);
      return at == spec.layout.npos ? 1 : values.size(dim(kAxesDim) + static_cast<int>(at));
    };
    cache.layers = size('l'), cache.rows = size('p') * size('s');
    require(slice_.has(kCacheIndex), "a cache needs an index");
    if (spec.consecutive) set_stride(kCacheStep, sequence(), 1);

    const int scales = slice_.has(kCacheScale) + (spec.scales != kAbsent);
    require(scales <= (size_of(values.dtype) == 1), "only a float8 or int8 cache takes a scale, and only one");
    if ((cache.writes_scale = spec.scales != kAbsent)) {
      const Buffer buffer = call_.result(spec.scales, "the cache's scales", kFloats);
      cache.scale_strides = attach_cache(kCacheScale, buffer, spec, 1);
      for (int d = 0; d < values.rank() - 1; ++d)
        require(buffer.size(d) == values.size(d), buffer, " does not match ", values);
    }
    const auto is_even = [&](const CacheStrides& by) { return by.page == size('s') * by.row; };
    if (size('p') > 1 && !(is_even(cache.strides) && is_even(cache.scale_strides))) cache.page_size = size('s');
  }

  CacheStrides attach_cache(Field view, const Buffer& buffer, const CacheSpec& spec, int64_t width) {
    const std::string_view layout = spec.layout;
    const int mapped = dim(kAxesDim);
    const auto has = [&](char letter) { return layout.find(letter) != layout.npos; };
    const int64_t heads = dimensions_[groups()].size * slice_.heads;
    bool fits = buffer.rank() == mapped + static_cast<int64_t>(layout.size()) && has('s') && layout.back() == 'd' &&
                (has('h') || heads == 1) && (has('2') || spec.member == 0) && has('l') == slice_.has(kCacheLayer);
    set_data(view, buffer);
    CacheStrides strides;
    for (int d = 0; fits && d < buffer.rank(); ++d) {
      const char letter = d < mapped ? 0 : layout[d - mapped];
      const int64_t size = buffer.size(d), stride = buffer.stride(d);
      const auto runs_along = [&](int own) { return set_stride(view, own, stride), size == dimensions_[own].size; };
      if (letter == 0) fits = runs_along(d);
      if (letter == 'b') fits = runs_along(batch());
      if (letter == 'g') fits = runs_along(groups());
      if (letter == 'h') fits = runs_along(inner());
      if (letter == 'h' && !has('g')) fits = size == heads, set_stride(view, groups(), slice_.heads * stride);
      if (letter == '1') fits = size == 1;
      if (letter == 'd') fits = size == width;
      if (letter == '2') fits = spec.member >= 0 && spec.member < size;
      if (letter == '2' && fits) view_of(job_, view).data += spec.member * stride;
      if (letter == 'l') strides.layer = stride;
      if (letter == 'p') strides.page = stride;
      if (letter == 's') strides.row = stride;
      if (letter) fits &= layout.find(letter) == static_cast<size_t>(d - mapped);
    }
    require(fits, buffer, " in layout '", layout, "' does not match ", source_);
    return strides;
  }

  void read_matmul() {
    require(heads_.size(kAxesDim) == source_.size(kLastDim), heads_, " does not have the hidden width of ", source_);
    require(source_.size(groups()) == 1 && source_.size(kHeadsDim) == 1, source_, " must have no heads");
    set_data(kSource, source_);
    for (int d = 0; d < inner(); ++d) set_stride(kSource, d, d == groups() ? 0 : source_.stride(d));
    Matmul& matmul = job_.matmul;
    matmul.hidden = source_.size(kLastDim);
    matmul.weight_hidden_stride = heads_.stride(kAxesDim), matmul.weight_channel_stride = heads_.stride(kLastDim);
    if (matmul.input_norm.width)
      matmul.input_norm.width = static_cast<int32_t>(minimum<int64_t>(matmul.hidden, INT32_MAX));
    attach_parameter(kInputWeight, slice_.buffers[kInputWeight], kFloats, matmul.hidden);
    const uint64_t token_dims = ~(uint64_t{1} << groups());
    attach_heads(kMatmulWeight, heads_, slice_.source, token_dims, bit(kAxesDim));
    if (slice_.has(kMatmulBias)) attach_heads(kMatmulBias, parameter(kMatmulBias, kFloats), slice_.source, token_dims);
    if (!slice_.has(kSavedProduct)) return;
    const Buffer saved = call_.result(slice_.buffers[kSavedProduct], "the saved product", {source_.dtype});
    attach_heads(kSavedProduct, saved, slice_.saved_range());
  }

  void read_span() {
    require(spec_.dim <= job_.width, "a span of dim=", spec_.dim, " does not fit ", source_);
    const auto dim = static_cast<int32_t>(spec_.dim);
    job_.span = {slice_.span_at_back ? job_.width - dim : 0, dim, static_cast<int32_t>(spec_.pair_distance)};
    Angles& angles = job_.angles;
    angles.columns = angles.per_channel && !angles.grid_width ? dim : dim / 2;
    const bool has_tables = slice_.has(kCos) || slice_.has(kSin) || angles.per_channel || angles.lookup;
    require(!slice_.has(kFrequencies) || !(has_tables || angles.has_one_table()),
            "frequencies exclude tables and their options");
    require(slice_.has(kFrequencies) || angles.lookup || !(slice_.has(kPositions) || slice_.has(kOffset)),
            "tables take an offset or positions only with lookup");
  }

  void read_angles() {
    Angles& angles = job_.angles;
    if (slice_.has(kFrequencies)) {
      angles.axis_count = read_positions(kNumbers);
    } else {
      read_tables();
    }
    if (angles.grid_width || slice_.has(kColumnCos) || slice_.has(kColumnSin)) read_grid();
    if (spec_.axes == kAbsent) return require(angles.axis_count == 1, "several position axes need the operand axes");
    const Buffer axes = call_.arg(spec_.axes, "axes", {DType::kS32});
    require(axes.rank() > 0 && axes.size(kLastDim) == angles.columns && !axes.empty(), axes, " must end in ",
            angles.columns);
    angles.axes = reinterpret_cast<const int32_t*>(axes.data);
  }

  // Returns the number of position axes.
  int32_t read_positions(DTypes dtypes) {
    if (slice_.has(kOffset)) parameter(kOffset, dtypes);
    if (!slice_.has(kPositions)) {
      job_.angles.positions.dtype = DType::kS64;  // That of the sequence index.
      job_.angles.first_index = static_cast<int32_t>(context_.first_token);
      set_stride(kSequenceIndex, sequence(), 1);
      return 1;
    }
    const Buffer positions = parameter(kPositions, dtypes);
    require(positions.size(kAxesDim) <= INT32_MAX, positions, " has too many axes");
    job_.angles.position_axis_stride = positions.size(kAxesDim) == 1 ? 0 : positions.stride(kAxesDim);
    return static_cast<int32_t>(positions.size(kAxesDim));
  }

  void read_tables() {
    Angles& angles = job_.angles;
    if (angles.has_one_table()) {
      require(angles.holds_angles != angles.holds_cos_then_sin && angles.per_channel && !slice_.has(kSin) &&
                  spec_.axes == kAbsent,
              "one table holds one kind of entry for each channel, and excludes sin and axes");
      attach_parameter(kSin, slice_.buffers[kCos], kFloats, angles.columns);
    }
    const Buffer cos = parameter(kCos, kFloats), sin = angles.has_one_table() ? cos : parameter(kSin, kFloats);
    const auto step = [](const Buffer& table) {
      return table.size(kAxesDim) == 1 ? 0 : table.stride(kAxesDim) / size_of(table.dtype);
    };
    require(cos.size(kAxesDim) == sin.size(kAxesDim) && step(cos) == step(sin) &&
                (!angles.lookup || cos.size(kHeadsDim) == sin.size(kHeadsDim)),
            cos, " does not match ", sin);
    require(cos.size(kAxesDim) <= INT32_MAX, cos, " has too many axes");
    angles.axis_count = static_cast<int32_t>(cos.size(kAxesDim));
    angles.table_axis_stride = step(cos);
    if (!angles.lookup) return;
    require(cos.is_in_order() && sin.is_in_order(), "tables that are looked up take no order");
    angles.table_rows = cos.size(kHeadsDim);
    const int32_t position_axes = read_positions(kIntegers);
    require(position_axes == 1 || position_axes == angles.axis_count, "positions and ", cos, " differ in their axes");
  }

  void read_grid() {
    Angles& angles = job_.angles;
    require(angles.lookup && angles.per_channel && !angles.has_one_table() && spec_.axes == kAbsent &&
                angles.columns % (2 * spec_.pair_distance) == 0,
            "a grid's tables are looked up, have a column for each channel of whole pairs, and exclude axes");
    require(angles.grid_width > 0 && angles.table_rows <= INT64_MAX / angles.grid_width,
            "grid_width must be positive, got ", angles.grid_width);
    for (const Buffer& table : {parameter(kColumnCos, {angles.cos.dtype}), parameter(kColumnSin, {angles.sin.dtype})}) {
      require(table.is_in_order() && table.size(kHeadsDim) >= angles.grid_width, table,
              " must have a row for each of the grid's ", angles.grid_width, " columns");
    }
    angles.table_rows *= angles.grid_width;
  }

  void read_norm_width() {
    Norm& norm = job_.norm;
    require(norm.width == kAbsent || (norm.width == job_.span.start && !norm.after_rope && !slice_.has(kNormInput)),
            "a norm over part of a head is a forward pass over all that comes before the span");
    if (norm.width == kAbsent) norm.width = job_.width;
  }

  void read_norm() {
    for (const int d : {batch(), sequence()}) {
      require(!dimensions_[d].stride[kWeight] && !dimensions_[d].stride[kBias],
              "a weight or bias may vary by head and along vmap dimensions only");
    }
    if (slice_.has(kNormMoments)) parameter(kNormMoments, {compute_dtype()});
    const bool backward = slice_.has(kNormInput);
    require(slice_.has(kWeightSums) == (backward && slice_.has(kWeight)) &&
                slice_.has(kBiasSums) == (backward && slice_.has(kBias)),
            "a gradient goes with its weight or bias and a norm input");
    if (!backward) return;
    attach_heads(kNormInput, call_.arg(slice_.buffers[kNormInput], "the norm's input", {source_.dtype}), slice_.target);
    if (slice_.has(kWeightSums)) read_sums(kWeightSums, "the weight's gradient");
    if (slice_.has(kBiasSums)) read_sums(kBiasSums, "the bias's gradient");
  }

  void read_sums(Field view, const char* name) {
    const int64_t number = slice_.buffers[view];
    const Buffer sums = call_.result(number, name, {compute_dtype()});
    const bool by_inner_head = sums.rank() > 0 && sums.size(kLastDim) != job_.width;
    attach(view, sums, job_.width * (by_inner_head ? slice_.heads : 1));
    require(!sums.empty() && !source_.empty() && sums.size(kHeadsDim) % context_.slot_parts == 0, name,
            " needs tokens and slots");
    const int64_t own_slots = sums.size(kHeadsDim) / context_.slot_parts;
    view_of(job_, view).data += context_.slot_part * own_slots * sums.stride(kHeadsDim);
    set_stride(view, inner(), by_inner_head ? job_.width * size_of(sums.dtype) : 0);

    Slots slots;
    int slot_dims = 0;
    int64_t count = 1;
    for (int d = 0; d <= inner(); ++d) {
      if (d == inner() ||
          (d >= dim(kLayoutDims) && (sums.size(d) == 1 || is_broadcast(call_.args.size() + number, d)))) {
        const int64_t size = d == inner() ? own_slots : sums.size(d);
        require((count *= size) <= INT32_MAX, sums, " has too many slots");
        slots.extent[slot_dims] = static_cast<int32_t>(size);
        slots.layout.stride[slot_dims++] = sums.stride(d);
      } else {
        require(sums.size(d) == dimensions_[d].size, sums, " does not match ", source_);
        set_stride(view, d, sums.stride(d));
      }
    }
    check_sums(view, sums, slots);
    job_.backward.slots = slots;
  }

  void check_sums(Field view, const Buffer& sums, const Slots& slots) const {
    const auto varies = [&](int d) { return dimensions_[d].stride[view] != 0; };
    const bool both = view == kBiasSums && job_.backward.weight_sums;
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
  const CallSpec& spec_;
  const SliceSpec& slice_;
  const SliceContext& context_;
  const Buffer source_, heads_;  // `heads_` gives the heads' count and width: the source, or a matmul's weight.
  Job job_;
  std::vector<Dimension> dimensions_;
};

}  // namespace

StridedSlice read_slice(const Call& call, const CallSpec& spec, const SliceSpec& slice, const SliceContext& context) {
  return SliceReader(call, spec, slice, context).read();
}

}  // namespace jax_rope
