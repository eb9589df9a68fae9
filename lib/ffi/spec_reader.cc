// Reads a call of `jax_rope_rotate_v2` or `jax_rope_project_v2`, whose attributes are nested dictionaries. The two
// differ only in that each slice of the second has a matmul.
//
// A list is a dictionary with the keys "0", "1" and so on. What is left out takes its default, and what is not known is
// refused. So a new option needs no new version, provided that leaving it out means what it did before.
#include "ffi/call_spec.h"

namespace jax_rope {
namespace {

class Reader {
 public:
  Reader(Call& call, bool has_matmul) : call_(call), has_matmul_(has_matmul), named_(call.args.size()) {}

  CallSpec read() {
    Attributes& from = call_.attributes;
    read_layouts(from);
    CallSpec spec;
    spec.broadcast_dims = from.optional<Integers>("widened");
    SliceSpec with_angles;
    require(from.section("rotation", [&](Attributes& inner) { read_rotation(inner, spec, with_angles); }),
            "the attribute 'rotation' is missing");
    read_list(from, "slices", [&](Attributes& inner) { read_slice(inner, spec.slices.emplace_back(with_angles)); });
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
  void read_layouts(Attributes& from) {
    for (const auto& [key, field] :
         {std::pair{"shapes", &BufferLayout::shape}, std::pair{"orders", &BufferLayout::order}}) {
      const Integers numbers = from.optional<Integers>(key);
      if (numbers.size() == 0) continue;
      call_.layouts.resize(call_.buffer_count());
      size_t next = 0;
      for (BufferLayout& layout : call_.layouts) {
        require(next < numbers.size() && static_cast<size_t>(numbers[next]) < numbers.size() - next, "'", key,
                "' needs an entry for each buffer");
        layout.*field = {numbers.begin() + next + 1, static_cast<size_t>(numbers[next])};
        next += 1 + numbers[next];
      }
      require(next == numbers.size(), "'", key, "' has more entries than there are buffers");
    }
  }

  template <class T>
  static void read_option(Attributes& from, std::string_view key, T& option) {
    option = from.optional(key, option);
  }

  static void read_option(Attributes& from, std::string_view key, int32_t& option) {
    const int64_t value = from.optional<int64_t>(key, option);
    require(value == static_cast<int32_t>(value), "'", key, "' must be within int32, got ", value);
    option = static_cast<int32_t>(value);
  }

  // Reads the parameters and options that `plan/fields.h` lists for a section.
  void read_fields(Attributes& from, std::string_view wanted, SliceSpec& slice) {
#define X(field, member, section, key, ...) \
  if (wanted == section) slice.buffers[field] = operand(from, key);
    JAX_ROPE_PARAMETERS(X)
#undef X
#define X(field, member, section, key) \
  if (wanted == section) read_option(from, key, slice.job.member);
    JAX_ROPE_OPTIONS(X)
#undef X
  }

  void read_rotation(Attributes& from, CallSpec& spec, SliceSpec& slice) {
    spec.dim = from.required<int64_t>("dim");
    spec.pair_distance = from.required<int64_t>("pair_distance");
    spec.sequence_dim = from.required<int64_t>("sequence_row");
    spec.group_dim = from.required<int64_t>("head_row");
    spec.axes = operand(from, "axes");
    read_fields(from, "rotation", slice);
  }

  // Returns the number of its buffer.
  static int64_t read_range(Attributes& from, HeadRange& range) {
    read_option(from, "first_head", range.first_head);
    read_option(from, "head_step", range.head_step);
    read_option(from, "first_channel", range.first_channel);
    return from.required<int64_t>("buffer");
  }

  void read_slice(Attributes& from, SliceSpec& slice) {
    from.section("source", [&](Attributes& inner) { slice.buffers[kSource] = name(read_range(inner, slice.source)); });
    from.section("target", [&](Attributes& inner) { slice.buffers[kTarget] = read_range(inner, slice.target); });
    slice.heads = from.required<int64_t>("heads");
    read_option(from, "width", slice.width);
    read_option(from, "rotates", slice.rotates);
    read_option(from, "span_at_back", slice.span_at_back);
    read_option(from, "follows", slice.follows);
    read_fields(from, "slice", slice);
    from.section("norm", [&](Attributes& inner) { read_norm(inner, slice); });
    from.section("cache", [&](Attributes& inner) { read_cache(inner, slice); });
    if (!has_matmul_) return;
    from.section("matmul", [&](Attributes& inner) { read_matmul(inner, slice); });
    require(slice.has(kMatmulWeight), "each slice needs a matmul with a weight");
  }

  void read_matmul(Attributes& from, SliceSpec& slice) {
    slice.buffers[kMatmulWeight] = operand(from, "weight");
    slice.buffers[kMatmulBias] = operand(from, "bias");
    read_option(from, "saved", slice.buffers[kSavedProduct]);
    read_option(from, "saved_after", slice.saved_after);
    from.section("input_norm", [&](Attributes& inner) {
      slice.job.matmul.input_norm.width = kAbsent;
      slice.job.matmul.input_norm.eps = inner.required<double>("eps");
      slice.buffers[kInputWeight] = operand(inner, "weight");
      read_fields(inner, "input_norm", slice);
    });
  }

  void read_norm(Attributes& from, SliceSpec& slice) {
    slice.job.norm.width = kAbsent;
    slice.job.norm.eps = from.required<double>("eps");
    read_fields(from, "norm", slice);
    require(slice.job.norm.width != 0, "a norm over part of a head needs some channels");
    slice.buffers[kNormInput] = operand(from, "input");
    read_option(from, "weight_sums", slice.buffers[kWeightSums]);
    read_option(from, "bias_sums", slice.buffers[kBiasSums]);
  }

  void read_cache(Attributes& from, SliceSpec& slice) {
    CacheSpec& cache = slice.cache.emplace();
    cache.layout = from.required<std::string_view>("layout");
    require(cache.layout.find_first_not_of("lbpshd2") == cache.layout.npos, "the cache layout '", cache.layout,
            "' has a letter that this build does not know");
    read_option(from, "member", cache.member);
    read_option(from, "consecutive", cache.consecutive);
    read_option(from, "scales", cache.scales);
    read_fields(from, "cache", slice);
  }

  Call& call_;
  const bool has_matmul_;
  std::vector<bool> named_;
};

}  // namespace

Work read_rotate_v2(Call& call) { return make_work(call, Reader(call, false).read()); }
Work read_project_v2(Call& call) { return make_work(call, Reader(call, true).read()); }

}  // namespace jax_rope
