// Translates a call of `jax_rope_rotate_v1`, which stored programs hold. Its meaning is fixed: add nothing here.
//
//   angles    i64[6]     the operands positions, offset, frequencies, cos, sin and axes, or -1
//   streams   i64[13 n]  for each slice, the fields of `SliceV1`
//   norms     f64[2 n]   for each slice, eps and weight_offset
//   shapes    i64[]      optional: another shape for each operand and then each result, all of one rank
//
// The rest are single values, which `ffi/call_spec.h` and `plan/job.h` describe. This version calls a slice a stream.
#include <set>

#include "ffi/call_spec.h"

namespace jax_rope {
namespace {

struct SliceV1 {
  int64_t source, source_head, target, target_head, heads, rotates, normed, weight;
  int64_t norm_input, weight_gradient, weight_total, cache_index, cache_scale;
};

constexpr size_t kSliceFields = sizeof(SliceV1) / sizeof(int64_t);

void read_layouts(Call& call) {
  const Integers shapes = call.attributes.optional<Integers>("shapes");
  const size_t count = call.buffer_count(), rank = shapes.size() / std::max<size_t>(count, 1);
  require(shapes.size() == count * rank, "'shapes' needs equally many sizes for each buffer");
  for (size_t i = 0; rank && i < count; ++i) call.layouts.push_back({{shapes.begin() + i * rank, rank}, {}});
}

// Returns a slice that has only the angles.
SliceSpec read_rotation(Attributes& from, CallSpec& spec) {
  const Integers numbers = from.required<Integers>("angles");
  require(numbers.size() == 6, "'angles' must have 6 entries");
  spec.dim = from.required<int64_t>("dim");
  spec.pair_distance = from.required<int64_t>("half");
  spec.sequence_dim = from.required<int64_t>("seq_row");
  spec.group_dim = from.required<int64_t>("head_row");
  SliceSpec slice;
  Angles& angles = slice.job.angles;
  angles.scale = from.required<double>("scale");
  angles.transposed = from.required<bool>("transposed");
  angles.per_channel = from.required<bool>("per_channel");
  angles.lookup = from.required<bool>("lookup");
  auto number = numbers.begin();
  for (const Field view : {kPositions, kOffset, kFrequencies, kCos, kSin}) slice.buffers[view] = *number++;
  spec.axes = *number;
  return slice;
}

// This version passes the caches' old contents without naming them.
std::vector<int64_t> unnamed_operands(const Call& call, const CallSpec& spec) {
  std::set<int64_t> named{spec.axes};
  bool caches = false;
  for (const SliceSpec& slice : spec.slices) {
    for (const Field view : kViews)
      named.insert(view == kTarget || view == kWeightSums ? kAbsent : slice.buffers[view]);
    caches |= slice.cache.has_value();
  }
  std::vector<int64_t> unnamed;
  for (size_t number = 0; caches && number < call.args.size(); ++number) {
    if (!named.count(number)) unnamed.push_back(number);
  }
  return unnamed;
}

}  // namespace

Work read_rotate_v1(Call& call) {
  read_layouts(call);
  Attributes& from = call.attributes;
  CallSpec spec;
  const SliceSpec with_angles = read_rotation(from, spec);
  spec.broadcast_dims = from.optional<Integers>("widened");
  const bool back = from.required<bool>("back"), paged = from.required<bool>("paged");
  const bool consecutive = from.required<bool>("consecutive");
  const Integers numbers = from.required<Integers>("streams");
  const auto norms = from.required<ffi::Span<const double>>("norms");
  const size_t count = numbers.size() / kSliceFields;
  require(count && numbers.size() == count * kSliceFields && norms.size() == count * 2, "'streams' must have ",
          kSliceFields, " entries for each stream, and 'norms' 2");

  for (size_t i = 0; i < count; ++i) {
    SliceV1 given;
    memcpy(&given, numbers.begin() + i * kSliceFields, sizeof(given));
    SliceSpec& slice = spec.slices.emplace_back(with_angles);
    slice.buffers[kSource] = given.source, slice.source.first_head = given.source_head;
    slice.buffers[kTarget] = given.target, slice.target.first_head = given.target_head;
    slice.heads = given.heads, slice.rotates = given.rotates, slice.span_at_back = back;
    require(given.normed || (given.weight == kAbsent && given.norm_input == kAbsent),
            "a stream without a norm takes no weight or norm input");
    if (given.normed) {
      Norm& norm = slice.job.norm;
      norm.width = kAbsent, norm.eps = norms[2 * i], norm.weight_offset = norms[2 * i + 1];
      slice.buffers[kWeight] = given.weight, slice.buffers[kNormInput] = given.norm_input;
      slice.buffers[kWeightSums] = given.weight_gradient;
    }
    if (given.weight_total != kAbsent) spec.totals.push_back({given.weight_gradient, given.weight_total});
    require(given.cache_index != kAbsent || given.cache_scale == kAbsent, "a cache scale needs a cache index");
    if (given.cache_index != kAbsent) {
      slice.cache = {paged ? "1psghd" : "1bsghd", 0, consecutive};
      slice.buffers[kCacheIndex] = given.cache_index, slice.buffers[kCacheScale] = given.cache_scale;
    }
  }
  spec.updated = unnamed_operands(call, spec);
  return make_work(call, spec);
}

}  // namespace jax_rope
