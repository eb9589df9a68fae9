// Translates a call of `jax_rope_rotate_v1`, which stored programs hold. Its meaning is fixed: add nothing here.
//
//   angles    i64[6]     the operands positions, offset, frequencies, cos, sin and axes, or -1
//   streams   i64[13 n]  for each slice, the fields of `Stream`
//   norms     f64[2 n]   for each slice, eps and weight_offset
//   shapes    i64[]      optional: another shape for each operand and then each result, all of one rank
//
// The rest are single values, which `RotationSpec`, `SliceSpec` and `CacheSpec` describe.
#include <set>

#include "ffi/rotate_spec.h"

namespace jax_rope {
namespace {

struct Stream {
  int64_t source, source_head, target, target_head, heads, turns, normed, weight;
  int64_t norm_input, weight_gradient, weight_total, cache_index, cache_scale;
};

constexpr size_t kStreamFields = sizeof(Stream) / sizeof(int64_t);

void read_forms(Call& call) {
  const Integers shapes = call.attributes.optional<Integers>("shapes");
  const size_t count = call.buffer_count(), rank = shapes.size() / std::max<size_t>(count, 1);
  require(shapes.size() == count * rank, "'shapes' needs equally many sizes for each buffer");
  for (size_t i = 0; rank && i < count; ++i) call.forms.push_back({{shapes.begin() + i * rank, rank}, {}});
}

RotationSpec read_rotation(Attributes& from) {
  const Integers angles = from.required<Integers>("angles");
  require(angles.size() == 6, "'angles' must have 6 entries");
  RotationSpec rotation;
  rotation.dim = from.required<int64_t>("dim");
  rotation.pair_distance = from.required<int64_t>("half");
  rotation.sequence_row = from.required<int64_t>("seq_row");
  rotation.head_row = from.required<int64_t>("head_row");
  rotation.scale = from.required<double>("scale");
  rotation.transposed = from.required<bool>("transposed");
  rotation.per_channel = from.required<bool>("per_channel");
  rotation.lookup = from.required<bool>("lookup");
  rotation.positions = angles[0], rotation.offset = angles[1], rotation.frequencies = angles[2];
  rotation.cos = angles[3], rotation.sin = angles[4], rotation.axes = angles[5];
  return rotation;
}

// This version passes the caches' old contents without naming them.
std::vector<int64_t> unnamed_operands(const Call& call, const RotateSpec& spec) {
  const RotationSpec& rotation = spec.rotation;
  std::set<int64_t> named{rotation.positions, rotation.offset, rotation.frequencies,
                          rotation.cos,       rotation.sin,    rotation.axes};
  bool caches = false;
  for (const SliceSpec& slice : spec.slices) {
    named.insert(slice.source.buffer);
    if (slice.norm) named.insert({slice.norm->weight, slice.norm->input});
    if (slice.cache) named.insert({slice.cache->index, slice.cache->fixed_scale}), caches = true;
  }
  std::vector<int64_t> unnamed;
  for (size_t number = 0; caches && number < call.args.size(); ++number) {
    if (!named.count(number)) unnamed.push_back(number);
  }
  return unnamed;
}

}  // namespace

Work read_rotate_v1(Call& call) {
  read_forms(call);
  Attributes& from = call.attributes;
  RotateSpec spec{read_rotation(from), {}, {}, from.optional<Integers>("widened")};
  const bool back = from.required<bool>("back"), paged = from.required<bool>("paged");
  const bool consecutive = from.required<bool>("consecutive");
  const Integers numbers = from.required<Integers>("streams");
  const auto norms = from.required<ffi::Span<const double>>("norms");
  const size_t count = numbers.size() / kStreamFields;
  require(count && numbers.size() == count * kStreamFields && norms.size() == count * 2, "'streams' must have ",
          kStreamFields, " entries for each stream, and 'norms' 2");

  for (size_t i = 0; i < count; ++i) {
    Stream stream;
    memcpy(&stream, numbers.begin() + i * kStreamFields, sizeof(stream));
    SliceSpec& slice = spec.slices.emplace_back();
    slice.source = {stream.source, stream.source_head}, slice.target = {stream.target, stream.target_head};
    slice.heads = stream.heads, slice.rotates = stream.turns, slice.span_at_back = back;
    require(stream.normed || (stream.weight == kAbsent && stream.norm_input == kAbsent),
            "a stream without a norm takes no weight or norm input");
    if (stream.normed) {
      NormSpec& norm = slice.norm.emplace();
      norm.eps = norms[2 * i], norm.weight_offset = norms[2 * i + 1];
      norm.weight = stream.weight, norm.input = stream.norm_input, norm.weight_sums = stream.weight_gradient;
    }
    if (stream.weight_total != kAbsent) spec.totals.push_back({stream.weight_gradient, stream.weight_total});
    require(stream.cache_index != kAbsent || stream.cache_scale == kAbsent, "a cache scale needs a cache index");
    if (stream.cache_index != kAbsent) {
      CacheSpec& cache = slice.cache.emplace();
      cache.layout = paged ? "1psghd" : "1bsghd";
      cache.consecutive = consecutive, cache.index = stream.cache_index, cache.fixed_scale = stream.cache_scale;
    }
  }
  spec.updated = unnamed_operands(call, spec);
  return make_work(call, spec);
}

}  // namespace jax_rope
