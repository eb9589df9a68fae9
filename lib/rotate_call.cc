#include "rotate_call.h"

#include "strided.h"

namespace jax_rope {
namespace {

constexpr int kRank = 6, kPositionAxis = -6, kFirstRow = -5, kInner = -2, kLast = -1;
constexpr int kStreamFields = sizeof(StreamFields) / sizeof(int64_t);
constexpr int64_t kAbsent = -1;
constexpr int64_t kWidestHead = 1 << 28;  // Offsets inside a head then fit int32, in bytes too.

const DTypes kFloats = {DType::kF32, DType::kBF16, DType::kF16, DType::kF64};
const DTypes kStorable = {DType::kF32, DType::kBF16, DType::kF16, DType::kF64, DType::kF8};
const DTypes kWideFloats = {DType::kF32, DType::kF64};
const DTypes kIntegers = {DType::kS32, DType::kU32, DType::kS64};
const DTypes kNumbers = {DType::kS32, DType::kU32, DType::kS64, DType::kF32, DType::kF64};

using Integers = ffi::Span<const int64_t>;

struct AngleFields {
  int64_t positions, offset, frequencies, cos, sin, axes;
};

// What all streams of a call share.
struct Settings {
  explicit Settings(const Call& call)
      : dim(call.attribute<int64_t>("dim")),
        half(call.attribute<int64_t>("half")),
        seq_row(call.attribute<int64_t>("seq_row")),
        head_row(call.attribute<int64_t>("head_row")),
        scale(call.attribute<double>("scale")),
        back(call.attribute<bool>("back")),
        transposed(call.attribute<bool>("transposed")),
        per_channel(call.attribute<bool>("per_channel")),
        lookup(call.attribute<bool>("lookup")),
        paged(call.attribute<bool>("paged")),
        consecutive(call.attribute<bool>("consecutive")) {
    require(dim >= 0 && half >= 1 && half <= kWidestHead && dim % (2 * half) == 0, "a span of dim=", dim,
            " does not split into pairs that are half=", half, " apart");
    require(seq_row >= 0 && seq_row < 3 && head_row >= 0 && head_row < 3 && seq_row != head_row,
            "seq_row and head_row must be two of 0, 1 and 2");
    const Integers numbers = call.attribute<Integers>("angles");
    require(numbers.size() * sizeof(int64_t) == sizeof(angles), "'angles' must have 6 entries");
    memcpy(&angles, numbers.begin(), sizeof(angles));
    if (call.attributes.contains("widened")) {
      widened = call.attribute<Integers>("widened");
      require(widened.size() == call.args.size() + call.results.size(), "'widened' needs an entry for each buffer");
    }
  }

  int64_t dim, half, seq_row, head_row;
  double scale;
  bool back, transposed, per_channel, lookup, paged, consecutive;
  AngleFields angles;
  Integers widened;
};

// Checks one stream's buffers against its source, and collects their strides.
class StreamReader {
 public:
  StreamReader(const Call& call, const Settings& settings, const StreamFields& fields)
      : call_(call), settings_(settings), fields_(fields), source_(call.arg(fields.source, "x", kFloats)) {
    require(source_.rank() >= kRank && source_.rank() < 64 && source_.size(kPositionAxis) == 1, source_,
            " must be [..., 1, row, row, row, heads, width]");
    require(source_.size(kLast) <= kWidestHead, source_, " is too wide");
    dimensions_.resize(source_.rank() - 1);
    for (int d = 0; d < source_.rank() - 1; ++d) {
      dimensions_[d].size = d == dim(kInner) ? fields.heads : source_.size(d);
      require(dimensions_[d].size <= INT32_MAX, source_, " has a dimension beyond int32");
    }
    job_.width = static_cast<int32_t>(source_.size(kLast));
    job_.half = 1;
    job_.axis_count = 1;
    job_.positions.dtype = DType::kS64;  // That of the sequence index.
  }

  void append_to(std::vector<StridedStream>& streams, double eps, double weight_offset) {
    attach_rows(kSource, source_, fields_.source_head);
    fields_.cache_index == kAbsent ? read_target() : read_cache();
    if (fields_.turns && settings_.dim) read_span();
    if (fields_.normed) read_norm(eps, weight_offset);
    require(fields_.normed || (fields_.weight == kAbsent && fields_.norm_input == kAbsent),
            "a stream without a norm takes no weight or norm input");
    require((fields_.weight_gradient != kAbsent) == (fields_.weight != kAbsent && fields_.norm_input != kAbsent),
            "a weight's gradient goes with a weight and a norm input");
    require(fields_.weight_total == kAbsent || fields_.weight_gradient != kAbsent, "a total needs partial sums");
    if (source_.empty()) return;
    require(dimensions_[row(settings_.head_row)].size * fields_.heads <= INT32_MAX, source_, " has too many heads");
    require(streams.empty() || streams[0].dimensions.size() == dimensions_.size(), source_,
            " differs in rank from the first stream");
    streams.push_back({job_, std::move(dimensions_)});
  }

 private:
  int dim(int axis) const { return source_.rank() + axis; }
  int row(int64_t number) const { return dim(kFirstRow) + static_cast<int>(number); }

  bool is_widened(size_t buffer, int d) const { return settings_.widened.size() && settings_.widened[buffer] >> d & 1; }

  void attach(Role role, const Buffer& buffer, int64_t last) {
    require(buffer.rank() == source_.rank() && buffer.size(kLast) == last, buffer, " must have the rank of ", source_,
            " and end in ", last);
    view_of(job_, role).data = buffer.data;
    view_of(job_, role).dtype = buffer.dtype;
  }

  // For a buffer with a row for every token and head. A cache has its own sizes along `free_dims`.
  void attach_rows(Role role, const Buffer& buffer, int64_t first_head, uint64_t free_dims = 0) {
    attach(role, buffer, job_.width);
    require(first_head >= 0 && fields_.heads >= 1 && first_head <= buffer.size(kInner) - fields_.heads, buffer,
            " does not have ", fields_.heads, " heads from head ", first_head);
    for (int d = 0; d <= dim(kInner); ++d) {
      if (free_dims >> d & 1) continue;
      require(d == dim(kInner) || buffer.size(d) == source_.size(d), buffer, " does not match ", source_);
      dimensions_[d].stride[role] = dimensions_[d].size == 1 ? 0 : buffer.stride(d);
    }
    if (!buffer.empty()) view_of(job_, role).data += first_head * buffer.stride(kInner);
  }

  // For an operand that may be shared along any dimension. The caller deals with `free_dims`.
  Buffer attach_side(Role role, int64_t number, const char* name, DTypes dtypes, int64_t last, uint64_t free_dims = 0) {
    const Buffer buffer = call_.arg(number, name, dtypes);
    attach(role, buffer, last);
    require(!buffer.empty() || source_.empty(), buffer, " is empty");
    for (int d = 0; d <= dim(kInner); ++d) {
      if (free_dims >> d & 1 || buffer.size(d) == 1 || is_widened(number, d)) continue;
      require(buffer.size(d) == dimensions_[d].size, buffer, " does not broadcast to ", source_);
      dimensions_[d].stride[role] = buffer.stride(d);
    }
    return buffer;
  }

  uint64_t bit(int axis) const { return uint64_t{1} << dim(axis); }

  void use_sequence_index() { dimensions_[row(settings_.seq_row)].stride[kSequenceIndex] = 1; }

  void read_target() {
    attach_rows(kTarget, call_.result(fields_.target, "the result", {source_.dtype}), fields_.target_head);
    require(fields_.cache_scale == kAbsent, "a cache scale needs a cache index");
  }

  void read_cache() {
    require(settings_.seq_row == 1 && settings_.head_row == 2 && fields_.norm_input == kAbsent,
            "a cache write is a forward pass on rows of batch, sequence and heads");
    const Buffer cache = call_.result(fields_.target, "the cache", kStorable);
    attach_rows(kTarget, cache, fields_.target_head, bit(kFirstRow + 1) | (settings_.paged ? bit(kFirstRow) : 0));
    job_.cache_rows = cache.size(row(1)) * (settings_.paged ? cache.size(row(0)) : 1);
    job_.cache_row_stride = cache.stride(row(1));
    attach_side(kCacheIndex, fields_.cache_index, "the cache index", kIntegers, 1);
    if ((job_.consecutive = settings_.consecutive)) use_sequence_index();
    if (fields_.cache_scale == kAbsent) return;
    require(cache.dtype == DType::kF8, "only a float8 cache takes a scale");
    attach_side(kCacheScale, fields_.cache_scale, "the cache scale", {DType::kF32}, 1);
  }

  void read_span() {
    require(settings_.dim <= job_.width, "a span of dim=", settings_.dim, " does not fit ", source_);
    job_.dim = static_cast<int32_t>(settings_.dim);
    job_.half = static_cast<int32_t>(settings_.half);
    job_.start = settings_.back ? job_.width - job_.dim : 0;
    job_.scale = settings_.scale;
    job_.transposed = settings_.transposed;
    job_.per_channel = settings_.per_channel;
    job_.lookup = settings_.lookup;
    settings_.angles.frequencies == kAbsent ? read_tables() : read_frequencies();
    if (settings_.angles.axes == kAbsent) {
      require(job_.axis_count == 1, "several position axes need the operand axes");
      return;
    }
    const Buffer axes = call_.arg(settings_.angles.axes, "axes", {DType::kS32});
    require(axes.rank() > 0 && axes.size(kLast) == job_.table_columns() && !axes.empty(), axes, " must end in ",
            job_.table_columns());
    job_.axes = reinterpret_cast<const int32_t*>(axes.data);
  }

  // Returns the number of position axes.
  int64_t read_positions(DTypes dtypes) {
    if (settings_.angles.positions == kAbsent) return use_sequence_index(), 1;
    const Buffer positions =
        attach_side(kPositions, settings_.angles.positions, "positions", dtypes, 1, bit(kPositionAxis));
    require(positions.size(kPositionAxis) <= INT32_MAX, positions, " has too many axes");
    job_.position_axis_stride = positions.size(kPositionAxis) == 1 ? 0 : positions.stride(kPositionAxis);
    return positions.size(kPositionAxis);
  }

  void read_frequencies() {
    const AngleFields& angles = settings_.angles;
    require(angles.cos == kAbsent && angles.sin == kAbsent && !job_.per_channel && !job_.lookup,
            "frequencies exclude tables and their options");
    attach_side(kFrequencies, angles.frequencies, "inv_freq", kWideFloats, job_.dim / 2);
    job_.axis_count = static_cast<int32_t>(read_positions(kNumbers));
    if (angles.offset != kAbsent) attach_side(kOffset, angles.offset, "offset", kNumbers, 1);
  }

  void read_tables() {
    const AngleFields& angles = settings_.angles;
    require(angles.offset == kAbsent && (job_.lookup || angles.positions == kAbsent),
            "tables take no offset, and positions only with lookup");
    const uint64_t free_dims = bit(kPositionAxis) | (job_.lookup ? bit(kInner) : 0);
    const Buffer cos = attach_side(kCos, angles.cos, "cos", kFloats, job_.table_columns(), free_dims);
    const Buffer sin = attach_side(kSin, angles.sin, "sin", kFloats, job_.table_columns(), free_dims);
    require(
        cos.size(kPositionAxis) == sin.size(kPositionAxis) && (!job_.lookup || cos.size(kInner) == sin.size(kInner)),
        cos, " does not match ", sin);
    require(cos.size(kPositionAxis) <= INT32_MAX, cos, " has too many axes");
    job_.axis_count = static_cast<int32_t>(cos.size(kPositionAxis));
    job_.table_axis_stride = cos.stride(kPositionAxis) / size_of(cos.dtype);
    job_.table_rows = cos.size(kInner);
    if (!job_.lookup) return;
    const int64_t position_axes = read_positions(kIntegers);
    require(position_axes == 1 || position_axes == job_.axis_count, "positions and ", cos, " differ in their axes");
  }

  void read_norm(double eps, double weight_offset) {
    job_.normed = true;
    job_.eps = eps;
    job_.per_width = 1.0 / std::max(job_.width, 1);
    job_.weight_offset = weight_offset;
    if (fields_.weight != kAbsent) {
      attach_side(kWeight, fields_.weight, "the weight", kFloats, job_.width);
      for (int d = dim(kPositionAxis); d <= dim(kInner); ++d) {
        require(dimensions_[d].stride[kWeight] == 0, "a weight may vary along vmap dimensions only");
      }
    }
    if (fields_.norm_input == kAbsent) return;
    attach_rows(kNormInput, call_.arg(fields_.norm_input, "the norm's input", {source_.dtype}), fields_.target_head);
    if (fields_.weight_gradient != kAbsent) read_weight_gradient();
  }

  void read_weight_gradient() {
    const DType dtype = source_.dtype == DType::kF64 ? DType::kF64 : DType::kF32;
    const Buffer sums = call_.result(fields_.weight_gradient, "the weight's gradient", {dtype});
    attach(kWeightGradient, sums, job_.width);
    require(!sums.empty() && !source_.empty(), "the weight's gradient needs tokens and slots");
    int pooled = 0;
    int64_t slots = 1;
    for (int d = 0; d <= dim(kInner); ++d) {
      const bool widened = is_widened(call_.args.size() + fields_.weight_gradient, d);
      if (d == dim(kInner) || (d >= dim(kFirstRow) && (sums.size(d) == 1 || widened))) {
        require((slots *= sums.size(d)) <= INT32_MAX, sums, " has too many slots");
        job_.pool.extent[pooled] = static_cast<int32_t>(sums.size(d));
        job_.pool.slots.stride[pooled++] = sums.stride(d);
      } else {
        require(sums.size(d) == source_.size(d), sums, " does not match ", source_);
        dimensions_[d].stride[kWeightGradient] = sums.size(d) == 1 ? 0 : sums.stride(d);
      }
    }
    if (fields_.weight_total == kAbsent) return;
    const Buffer total = call_.result(fields_.weight_total, "the weight's total gradient", kFloats);
    attach(kWeightTotal, total, job_.width);

    for (int d = 0; d <= dim(kInner); ++d) {
      require(total.size(d) == (d < dim(kPositionAxis) ? sums.size(d) : 1) &&
                  (d == dim(kInner) || total.size(d) == sums.size(d)),
              total, " is not the sum of ", sums);
      dimensions_[d].stride[kWeightTotal] = total.size(d) == 1 ? 0 : total.stride(d);
    }
  }

  const Call& call_;
  const Settings& settings_;
  const StreamFields& fields_;
  const Buffer source_;
  std::vector<Dimension> dimensions_;
  Job job_{};
};

// Otherwise a result would be left holding whatever its memory held before.
void require_results_written(const Call& call, const std::vector<StreamFields>& streams) {
  for (int64_t number = 0; number < static_cast<int64_t>(call.results.size()); ++number) {
    int64_t heads = 0, sums = 0;
    for (const StreamFields& stream : streams) {
      sums += (stream.weight_gradient == number) + (stream.weight_total == number);
      if (stream.target != number) continue;
      require(stream.target_head == heads, "the streams of result ", number, " must follow one another");
      heads += stream.heads;
    }
    const Buffer result = call.result(number, "the result", kStorable);
    require(heads ? !sums && heads == result.size(kInner) : sums == 1, "the streams do not write all of ", result,
            " exactly once");
  }
}

}  // namespace

std::vector<Job> read_rotate_call(const Call& call) {
  const Settings settings(call);
  const Integers numbers = call.attribute<Integers>("streams");
  const auto norms = call.attribute<ffi::Span<const double>>("norms");
  std::vector<StreamFields> streams(numbers.size() / kStreamFields);
  require(!streams.empty() && numbers.size() == streams.size() * kStreamFields && norms.size() == streams.size() * 2,
          "'streams' must have ", kStreamFields, " entries for each stream, and 'norms' 2");
  memcpy(streams.data(), numbers.begin(), numbers.size() * sizeof(int64_t));

  std::vector<StridedStream> strided;
  strided.reserve(streams.size());
  for (size_t i = 0; i < streams.size(); ++i) {
    StreamReader(call, settings, streams[i]).append_to(strided, norms[2 * i], norms[2 * i + 1]);
  }
  require_results_written(call, streams);
  const int first_row = strided.empty() ? 0 : static_cast<int>(strided[0].dimensions.size()) + 1 + kFirstRow;
  return make_jobs(std::move(strided), first_row + static_cast<int>(settings.head_row));
}

}  // namespace jax_rope
