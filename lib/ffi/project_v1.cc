// Translates a call of `jax_rope_project_v1`, which stored programs hold. Its meaning is fixed: add nothing here.
//
// x is [outer, inner, hidden], a weight [hidden, columns], a result [outer, inner, columns], and positions and offsets
// [axes, outer, inner]. The sections q, k, v and gate each take runs of `run` columns, `stride` apart, from `first`.
#include "ffi/call_spec.h"

namespace jax_rope {
namespace {

class Translator {
 public:
  explicit Translator(Call& call) : call_(call), x_(call.arg(0, "x", kFloats)), shapes_(call.buffer_count()) {}

  Work read() {
    Attributes& from = call_.attributes;
    head_dim_ = from.required<int64_t>("head_dim");
    require(x_.rank() == 3 && !x_.empty() && head_dim_ > 0, x_, " must have 3 dimensions, and 'head_dim' be positive");
    call_.layouts.resize(call_.buffer_count());
    spec_.sequence_dim = 1, spec_.group_dim = 2;
    shared_.buffers[kSource] = 0;
    reshape(0, {1, x_.size(0), x_.size(1), 1, 1, x_.size(2)});
    from.section("rotation", [&](Attributes& inner) { read_rotation(inner); });
    for (const char* name : {"q", "k", "v", "gate"}) from.section(name, [&](Attributes& inner) { read_slice(inner); });
    from.refuse_unknown();
    return make_work(call_, spec_);
  }

 private:
  // `number` counts the operands and then the results.
  void reshape(size_t number, std::vector<int64_t> shape) {
    shapes_[number] = std::move(shape);
    call_.layouts[number].shape = {shapes_[number].data(), shapes_[number].size()};
  }

  int64_t operand(Attributes& from, const char* name, int64_t hidden = 1) {
    const int64_t number = from.optional(name, kAbsent);
    if (number == kAbsent) return number;
    const int64_t heads = call_.arg(number, name, kFloats).elements() / hidden / head_dim_;
    reshape(number, {hidden, 1, 1, heads == 1 ? 1 : groups_, heads == 1 ? 1 : heads / groups_, head_dim_});
    return number;
  }

  int64_t columns_of(int64_t result) const {
    return call_.result(result, "the result", kFloats).elements() / x_.size(0) / x_.size(1);
  }

  int64_t result(int64_t number) {
    const int64_t heads = columns_of(number) / head_dim_ / groups_;
    reshape(call_.args.size() + number, {1, x_.size(0), x_.size(1), groups_, heads, head_dim_});
    return number;
  }

  // In heads.
  int64_t count(Attributes& from, const char* name) const {
    const int64_t columns = from.required<int64_t>(name);
    require(columns >= 0 && columns <= INT32_MAX && columns % head_dim_ == 0, "'", name, "' must be whole heads");
    return columns / head_dim_;
  }

  void read_rotation(Attributes& from) {
    const int64_t start = from.required<int64_t>("start");
    spec_.dim = from.required<int64_t>("dim");
    spec_.pair_distance = from.required<int64_t>("pair_distance");
    spec_.axes = from.optional("axes", kAbsent);
    require(start == 0 || (start > 0 && spec_.dim == head_dim_ - start), "the span must be at one end of the head");
    shared_.span_at_back = start > 0;
    shared_.job.angles.scale = from.optional("scale", 1.0);
    const int64_t frequencies = shared_.buffers[kFrequencies] = from.required<int64_t>("frequencies");
    const int64_t pairs = call_.arg(frequencies, "frequencies", kFloats).elements();
    reshape(frequencies, {1, 1, 1, 1, 1, pairs});
    for (const auto& [view, name] : {std::pair{kPositions, "positions"}, std::pair{kOffset, "offset"}}) {
      if ((shared_.buffers[view] = from.optional(name, kAbsent)) == kAbsent) continue;
      const Buffer buffer = call_.arg(shared_.buffers[view], name, {DType::kS32});
      require(buffer.rank() == 3, buffer, " must have 3 dimensions");
      reshape(shared_.buffers[view], {buffer.size(0), buffer.size(1), buffer.size(2), 1, 1, 1});
    }
  }

  void read_slice(Attributes& from) {
    SliceSpec& slice = spec_.slices.emplace_back(shared_);
    const int64_t target = from.required<int64_t>("result"), heads = columns_of(target) / head_dim_;
    const int64_t run = count(from, "run"), stride = count(from, "stride");
    // Several runs of several q heads are the groups of packing="grouped".
    if (spec_.slices.size() == 1 && run > 1 && heads > run) groups_ = heads / run;
    slice.heads = heads / groups_;
    slice.source = {count(from, "first"), run == 1 && slice.heads > 1 ? stride : 1};
    slice.buffers[kTarget] = result(target);
    const int64_t weight = slice.buffers[kMatmulWeight] = operand(from, "weight", x_.size(2));
    require(weight != kAbsent &&
                (groups_ > 1 ? run == slice.heads && stride == shapes_[weight][4] : run == 1 || run == heads),
            "'weight', 'run' and 'stride' must describe runs of heads that fill the result");
    slice.buffers[kMatmulBias] = operand(from, "bias");
    from.section("saved", [&](Attributes& inner) {
      slice.buffers[kSavedProduct] = result(inner.required<int64_t>("result"));
      slice.saved_after = count(inner, "shift");
    });
    from.section("norm", [&](Attributes& inner) {
      Norm& norm = slice.job.norm;
      norm.width = kAbsent, norm.eps = inner.required<double>("eps");
      norm.weight_offset = inner.optional<double>("weight_offset");
      slice.buffers[kWeight] = operand(inner, "weight");
    });
    slice.rotates = from.optional<bool>("rotates");
    require(spec_.dim || !slice.rotates, "'rotates' needs the attribute 'rotation'");
    slice.job.multiplier.constant = from.optional("multiplier", 1.0);
  }

  Call& call_;
  const Buffer x_;
  std::vector<std::vector<int64_t>> shapes_;
  int64_t head_dim_ = 0, groups_ = 1;
  CallSpec spec_;
  SliceSpec shared_;
};

}  // namespace

Work read_project_v1(Call& call) { return Translator(call).read(); }

}  // namespace jax_rope
