// Reads a call of `jax_rope_project_v1`, which `jax_rope/_ops/fused_projection.py` writes.
//
// x is [outer, inner, hidden], a weight [hidden, columns], and a result [outer, inner, columns]. An attribute that
// names a buffer holds its number. What is left out takes its default, and what is not known is refused.
#include "ffi/project_call.h"

#include <limits>
#include <optional>

namespace jax_rope {
namespace {

using namespace projection;

// Leaves room for the tiles that reach past the end.
constexpr int64_t kMaxSize = std::numeric_limits<int32_t>::max() - 1024;

class Reader {
 public:
  explicit Reader(Call& call) : call_(call), x_(call.arg(0, "x", {DType::kBF16, DType::kF16})) {}

  Problem read() {
    Attributes& from = call_.attributes;
    check_matrix(x_, 3);
    problem_.dtype = x_.dtype;
    problem_.x = x_.data;
    problem_.tokens = size(x_.size(0) * x_.size(1), "the number of tokens");
    problem_.hidden = x_.size(2);
    problem_.head_dim = size(from, "head_dim");
    require(problem_.head_dim == 64 || problem_.head_dim == 128 || problem_.head_dim == 256,
            "'head_dim' must be 64, 128 or 256");
    problem_.rotation.inner_tokens = x_.size(1);
    const bool has_rotation = from.section("rotation", [&](Attributes& inner) { read_rotation(inner); });
    for (const char* name : {"q", "k", "v", "gate"}) {
      from.section(name, [&](Attributes& inner) { read_projection(inner, has_rotation); });
    }
    require(problem_.count > 0, "no attribute describes a projection");
    from.refuse_unknown();
    return problem_;
  }

 private:
  static int32_t size(int64_t value, std::string_view name) {
    require(0 <= value && value <= kMaxSize, name, " is ", value, ", outside 0 to ", kMaxSize);
    return static_cast<int32_t>(value);
  }

  static int32_t size(Attributes& from, std::string_view name) { return size(from.required<int64_t>(name), name); }

  static void check_alignment(const Buffer& buffer, uintptr_t bytes) {
    require(reinterpret_cast<uintptr_t>(buffer.data) % bytes == 0, buffer, " must be aligned to ", bytes, " bytes");
  }

  // What a bulk copy asks of it.
  static void check_matrix(const Buffer& buffer, int rank) {
    require(buffer.rank() == rank && !buffer.empty() && size(buffer.size(-1), buffer.name) % 8 == 0, buffer,
            " must have ", rank, " dimensions, none empty, and the last a multiple of 8");
    check_alignment(buffer, 16);
  }

  std::optional<Buffer> operand(Attributes& from, const char* name, DTypes allowed) const {
    const int64_t number = from.optional<int64_t>(name, -1);
    return number == -1 ? std::nullopt : std::optional(call_.arg(number, name, allowed));
  }

  Output output(int64_t number, const char* name) const {
    const Buffer buffer = call_.result(number, name, {x_.dtype});
    check_matrix(buffer, 3);
    require(buffer.size(0) == x_.size(0) && buffer.size(1) == x_.size(1), buffer, " must have the tokens of ", x_);
    return {buffer.data, static_cast<int32_t>(buffer.size(2))};
  }

  // Returns it with its length, which must be one of the two.
  std::pair<Vector, int64_t> vector(Attributes& from, const char* name, int64_t length, int64_t other_length) const {
    const auto buffer = operand(from, name, {x_.dtype, DType::kF32});
    if (!buffer) return {};
    require(buffer->rank() == 1 && (buffer->size(0) == length || buffer->size(0) == other_length), *buffer,
            " does not have one entry for each channel");
    check_alignment(*buffer, 2 * size_of(buffer->dtype));
    return {{buffer->data, buffer->dtype == DType::kF32}, buffer->size(0)};
  }

  // [axes or 1, outer or 1, inner or 1]
  TokenValues token_values(const Buffer& buffer) const {
    const auto fits = [&](int axis, int64_t full) { return buffer.size(axis) == 1 || buffer.size(axis) == full; };
    require(buffer.rank() == 3 && fits(0, problem_.rotation.axis_count) && fits(1, x_.size(0)) && fits(2, x_.size(1)),
            buffer, " does not fit the position axes and the tokens of ", x_);
    size(buffer.elements(), buffer.name);
    const auto stride = [&](int axis) -> int32_t { return buffer.size(axis) == 1 ? 0 : buffer.stride(axis) / 4; };
    return {reinterpret_cast<const int32_t*>(buffer.data), stride(0), stride(1), stride(2)};
  }

  void read_rotation(Attributes& from) {
    Rotation& rotation = problem_.rotation;
    rotation.start = size(from, "start");
    rotation.dim = size(from, "dim");
    rotation.pair_distance = size(from, "pair_distance");
    rotation.scale = from.optional("scale", 1.0);
    const int64_t distance = rotation.pair_distance;
    require(rotation.start % 2 == 0 && rotation.dim > 0 && rotation.dim <= problem_.head_dim - rotation.start,
            "the span must lie inside the head, and start at an even channel");
    require(distance > 0 && (distance == 1 || distance % 2 == 0) && rotation.dim % (2 * distance) == 0,
            "'pair_distance' must be 1 or even, and divide half of 'dim'");

    const auto per_pair = [&](const Buffer& buffer) {
      require(buffer.rank() == 1 && buffer.size(0) == rotation.dim / 2, buffer, " must have one entry for each pair");
      return buffer.data;
    };
    const Buffer frequencies = call_.arg(from.required<int64_t>("frequencies"), "frequencies", {DType::kF32});
    rotation.frequencies = reinterpret_cast<const float*>(per_pair(frequencies));
    if (const auto axes = operand(from, "axes", {DType::kS32})) {
      rotation.axes = reinterpret_cast<const int32_t*>(per_pair(*axes));
    }
    rotation.positions.inner_stride = 1;
    if (const auto positions = operand(from, "positions", {DType::kS32})) {
      if (rotation.axes && positions->rank() > 0) rotation.axis_count = size(positions->size(0), "the number of axes");
      require(0 < rotation.axis_count && rotation.axis_count <= kMaxAxes, *positions, " must have 1 to ", kMaxAxes,
              " position axes");
      rotation.positions = token_values(*positions);
    }
    if (const auto offset = operand(from, "offset", {DType::kS32})) rotation.offset = token_values(*offset);
  }

  void read_projection(Attributes& from, bool has_rotation) {
    Projection& projection = problem_.projections[problem_.count++];
    const int32_t head_dim = problem_.head_dim;
    const Buffer weight = call_.arg(from.required<int64_t>("weight"), "weight", {x_.dtype});
    check_matrix(weight, 2);
    require(weight.size(0) == problem_.hidden, weight, " does not have the hidden width of ", x_);
    projection.weight = weight.data;
    projection.weight_width = weight.size(1);
    projection.result = output(from.required<int64_t>("result"), "result");
    const int32_t width = projection.result.width;

    const Columns columns = projection.columns = {size(from, "first"), size(from, "run"), size(from, "stride")};
    require(columns.run > 0 && columns.stride >= columns.run && width % columns.run == 0 &&
                (columns.first | columns.run | columns.stride) % head_dim == 0,
            "'first', 'run' and 'stride' must describe runs of whole heads that fill the result");
    const int64_t end = columns.first + int64_t{width / columns.run - 1} * columns.stride + columns.run;
    require(end <= weight.size(1), "a projection reaches column ", end, " of ", weight);

    from.section("saved", [&](Attributes& inner) {
      projection.saved = output(inner.required<int64_t>("result"), "saved");
      projection.saved_shift = size(inner, "shift");
      require(projection.saved_shift % head_dim == 0 && projection.saved_shift + end <= projection.saved.width,
              "'shift' must be whole heads, and leave the projection inside the saved result");
    });
    projection.bias = vector(from, "bias", weight.size(1), weight.size(1)).first;
    projection.norm.present = from.section("norm", [&](Attributes& inner) {
      projection.norm.eps = inner.required<double>("eps");
      projection.norm.weight_offset = inner.optional<double>("weight_offset");
      const auto [values, length] = vector(inner, "weight", head_dim, width);
      projection.norm.weight = values;
      projection.norm.weight_per_head = length > head_dim;
    });
    projection.rotates = from.optional<bool>("rotates");
    require(has_rotation || !projection.rotates, "'rotates' needs the attribute 'rotation'");
    projection.multiplier = from.optional("multiplier", 1.0);
  }

  Call& call_;
  const Buffer x_;
  Problem problem_{};
};

}  // namespace

Problem read_project_call(Call& call) { return Reader(call).read(); }

}  // namespace jax_rope
