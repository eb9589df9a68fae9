// Reads a call of `jax_rope_rotate_v2`, whose attributes are nested dictionaries with the names of `RotateSpec`.
//
// A list is a dictionary with the keys "0", "1" and so on. What is left out takes its default, and what is not known is
// refused. So a new option needs no new version, provided that leaving it out means what it did before.
#include "ffi/rotate_spec.h"

namespace jax_rope {
namespace {

class Reader {
 public:
  explicit Reader(Call& call) : call_(call), named_(call.args.size()) {}

  RotateSpec read() {
    Attributes& from = call_.attributes;
    read_forms(from);
    RotateSpec spec;
    spec.widened = from.optional<Integers>("widened");
    require(from.section("rotation", [&](Attributes& inner) { read_rotation(inner, spec.rotation); }),
            "the attribute 'rotation' is missing");
    read_list(from, "slices", [&](Attributes& inner) { read_slice(inner, spec.slices.emplace_back()); });
    read_list(from, "totals", [&](Attributes& inner) {
      spec.totals.push_back({inner.required<int64_t>("sums"), inner.required<int64_t>("total")});
    });
    for (const int64_t number : from.optional<Integers>("updated")) spec.updated.push_back(name(number));
    from.refuse_unknown();
    const size_t unnamed = std::find(named_.begin(), named_.end(), false) - named_.begin();
    require(unnamed == named_.size(), "no attribute names operand ", unnamed);
    return spec;
  }

 private:
  int64_t name(int64_t operand) {
    if (static_cast<size_t>(operand) < named_.size()) named_[operand] = true;
    return operand;
  }

  int64_t operand(Attributes& from, std::string_view key) { return name(from.optional(key, kAbsent)); }

  template <class Read>
  static void read_list(Attributes& from, std::string_view key, const Read& read) {
    from.section(key, [&](Attributes& list) {
      for (size_t i = 0; list.section(std::to_string(i), read);) ++i;
    });
  }

  // Each holds, for every operand and then every result, a count and that many numbers.
  void read_forms(Attributes& from) {
    for (const auto& [key, field] : {std::pair{"shapes", &Form::shape}, std::pair{"orders", &Form::order}}) {
      const Integers numbers = from.optional<Integers>(key);
      if (numbers.size() == 0) continue;
      call_.forms.resize(call_.buffer_count());
      size_t next = 0;
      for (Form& form : call_.forms) {
        require(next < numbers.size() && static_cast<size_t>(numbers[next]) < numbers.size() - next, "'", key,
                "' needs an entry for each buffer");
        form.*field = {numbers.begin() + next + 1, static_cast<size_t>(numbers[next])};
        next += 1 + numbers[next];
      }
      require(next == numbers.size(), "'", key, "' has more entries than there are buffers");
    }
  }

  void read_rotation(Attributes& from, RotationSpec& rotation) {
    rotation.dim = from.required<int64_t>("dim");
    rotation.pair_distance = from.required<int64_t>("pair_distance");
    rotation.sequence_row = from.required<int64_t>("sequence_row");
    rotation.head_row = from.required<int64_t>("head_row");
    rotation.scale = from.optional("scale", rotation.scale);
    rotation.holds_angles = from.optional<bool>("holds_angles");
    rotation.holds_cos_then_sin = from.optional<bool>("holds_cos_then_sin");
    rotation.transposed = from.optional<bool>("transposed");
    rotation.per_channel = from.optional<bool>("per_channel");
    rotation.lookup = from.optional<bool>("lookup");
    rotation.positions = operand(from, "positions");
    rotation.offset = operand(from, "offset");
    rotation.frequencies = operand(from, "frequencies");
    rotation.cos = operand(from, "cos");
    rotation.sin = operand(from, "sin");
    rotation.axes = operand(from, "axes");
    rotation.grid_width = from.optional<int64_t>("grid_width");
    rotation.column_cos = operand(from, "column_cos");
    rotation.column_sin = operand(from, "column_sin");
  }

  static void read_window(Attributes& from, Window& window) {
    window.buffer = from.required<int64_t>("buffer");
    window.first_head = from.optional<int64_t>("first_head");
    window.head_step = from.optional("head_step", window.head_step);
    window.first_channel = from.optional<int64_t>("first_channel");
  }

  void read_slice(Attributes& from, SliceSpec& slice) {
    from.section("source", [&](Attributes& inner) { read_window(inner, slice.source); });
    from.section("target", [&](Attributes& inner) { read_window(inner, slice.target); });
    name(slice.source.buffer);
    slice.heads = from.required<int64_t>("heads");
    slice.width = from.optional("width", kAbsent);
    slice.rotates = from.optional<bool>("rotates");
    slice.span_at_back = from.optional<bool>("span_at_back");
    slice.follows = from.optional("follows", kAbsent);
    slice.constant_multiplier = from.optional("constant_multiplier", slice.constant_multiplier);
    slice.multiplier = operand(from, "multiplier");
    from.section("norm", [&](Attributes& inner) { read_norm(inner, slice.norm.emplace()); });
    from.section("cache", [&](Attributes& inner) { read_cache(inner, slice.cache.emplace()); });
  }

  void read_norm(Attributes& from, NormSpec& norm) {
    norm.eps = from.required<double>("eps");
    norm.weight_offset = from.optional<double>("weight_offset");
    norm.centered = from.optional<bool>("centered");
    norm.all_heads = from.optional<bool>("all_heads");
    norm.after_rope = from.optional<bool>("after_rope");
    norm.width = from.optional("width", kAbsent);
    norm.weight = operand(from, "weight");
    norm.bias = operand(from, "bias");
    norm.moments = operand(from, "moments");
    norm.input = operand(from, "input");
    norm.weight_sums = from.optional("weight_sums", kAbsent);
    norm.bias_sums = from.optional("bias_sums", kAbsent);
  }

  void read_cache(Attributes& from, CacheSpec& cache) {
    cache.layout = from.required<std::string_view>("layout");
    require(cache.layout.find_first_not_of("lbpshd2") == cache.layout.npos, "the cache layout '", cache.layout,
            "' has a letter that this build does not know");
    cache.member = from.optional<int64_t>("member");
    cache.consecutive = from.optional<bool>("consecutive");
    cache.index = operand(from, "index");
    cache.layer = operand(from, "layer");
    cache.fixed_scale = operand(from, "fixed_scale");
    cache.scales = from.optional("scales", kAbsent);
  }

  Call& call_;
  std::vector<bool> named_;
};

}  // namespace

Work read_rotate_v2(Call& call) { return make_work(call, Reader(call).read()); }

}  // namespace jax_rope
