// Checks what concerns a whole call, has each slice checked, and returns the call's `Work`.
#include "ffi/call_spec.h"

#include <set>

namespace jax_rope {
namespace {

// What a slice writes of a result.
struct Region {
  int64_t buffer;
  HeadRange range;
  int64_t heads, first_token, tokens, elements;

  bool overlaps(const Region& other) const {
    const auto meet = [](int64_t a, int64_t count_a, int64_t b, int64_t count_b) {
      return a < b + count_b && b < a + count_a;
    };
    const HeadRange &a = range, &b = other.range;
    const bool alternate = a.head_step == b.head_step && (a.first_head - b.first_head) % a.head_step;
    return buffer == other.buffer && !alternate && meet(first_token, tokens, other.first_token, other.tokens) &&
           meet(a.first_head, (heads - 1) * a.head_step + 1, b.first_head, (other.heads - 1) * b.head_step + 1);
  }
};

// Checks that the slices write each result exactly once. Otherwise a result could keep whatever its memory held.
class Coverage {
 public:
  explicit Coverage(const Call& call) : call_(call), elements_(call.results.size()) {}

  void add(const Region& region) {
    for (const Region& other : regions_) require(!region.overlaps(other), "slices overlap in result ", other.buffer);
    regions_.push_back(region);
    elements_[region.buffer] += region.elements;
  }

  void add_part(int64_t number, int64_t slot_parts) {
    if (number != kAbsent) elements_[number] += result(number).elements() / slot_parts;
  }

  // What is not written of a cache is meant to stay.
  void add_cache(int64_t number) {
    if (number != kAbsent) elements_[number] = result(number).elements();
  }

  void require_whole() const {
    for (size_t number = 0; number < elements_.size(); ++number) {
      const Buffer buffer = result(number);
      require(elements_[number] == buffer.elements(), "the slices do not write all of ", buffer, " exactly once");
    }
  }

 private:
  Buffer result(int64_t number) const { return call_.result(number, "the result", kResultDTypes); }

  const Call& call_;
  std::vector<Region> regions_;
  std::vector<int64_t> elements_;
};

void check_settings(const Call& call, const CallSpec& spec) {
  const int64_t distance = spec.pair_distance, sequence = spec.sequence_dim, heads = spec.group_dim;
  require(spec.dim >= 0 && distance >= 1 && distance <= kMaxHeadDim && spec.dim % (2 * distance) == 0,
          "a span of dim=", spec.dim, " does not split into pairs that are ", distance, " apart");
  require(sequence >= 0 && sequence < 3 && heads >= 0 && heads < 3 && sequence != heads,
          "the rows of the sequence and the heads must be two of 0, 1 and 2");
  require(spec.broadcast_dims.size() == 0 || spec.broadcast_dims.size() == call.buffer_count(),
          "'widened' needs an entry for each buffer");
  require(!spec.slices.empty(), "there are no slices");
}

bool share_sums(const SliceSpec& a, const SliceSpec& b) {
  return a.buffers[kWeightSums] == b.buffers[kWeightSums] && a.buffers[kBiasSums] == b.buffers[kBiasSums];
}

// `ends` says where each earlier slice's tokens end.
SliceContext context_of(const std::vector<SliceSpec>& slices, const std::vector<int64_t>& ends) {
  const int64_t number = ends.size(), follows = slices[number].follows;
  require(follows >= kAbsent && follows < number, "a slice can only follow an earlier one");
  SliceContext context{follows != kAbsent, follows == kAbsent ? 0 : ends[follows]};
  for (int64_t i = 0; i < static_cast<int64_t>(slices.size()); ++i) {
    context.joined |= slices[i].follows == number;
    if (i != number && share_sums(slices[i], slices[number])) context.slot_part += i < number, ++context.slot_parts;
  }
  return context;
}

GradientTotal read_total(const Call& call, const TotalSpec& spec) {
  const Buffer sums = call.result(spec.sums, "the partial sums", kF32OrF64);
  const Buffer total = call.result(spec.total, "the total gradient", kFloats);
  require(sums.rank() >= kRank && total.rank() == sums.rank(), total, " must have the rank of ", sums);
  bool fits = sums.is_in_order() && total.is_in_order() && !sums.empty() && sums.size(kHeadsDim) <= INT32_MAX &&
              total.size(kHeadsDim) * total.size(kLastDim) == sums.size(kLastDim);
  for (int d = 0; d < sums.rank() + kHeadsDim; ++d) fits &= total.size(d) == sums.size(d);
  require(fits, total, " is not the sum of ", sums);
  return {sums.data,  total.data, total.elements() / sums.size(kLastDim), sums.size(kHeadsDim), sums.size(kLastDim),
          sums.dtype, total.dtype};
}

// A cache's result is meant to alias its operand. On a GPU, XLA may give it other memory all the same, where it fuses
// the call with the slices that `scan` takes and stacks. The rows that are not written must then be copied over.
std::vector<Copy> copies_of_caches(const Call& call, const CallSpec& spec) {
  std::set<int64_t> results;
  for (const SliceSpec& slice : spec.slices) {
    if (slice.cache) results.insert({slice.buffers[kTarget], slice.cache->scales});
  }
  results.erase(kAbsent);
  require(results.size() == spec.updated.size(), "each cache needs an operand with what it held");
  std::vector<Copy> copies;
  auto operand = spec.updated.begin();
  for (const int64_t number : results) {
    const Buffer before = call.arg(*operand++, "the old cache", kResultDTypes),
                 after = call.result(number, "the cache", kResultDTypes);
    require(before.dtype == after.dtype && before.elements() == after.elements(), before, " does not match ", after);
    const size_t bytes = after.elements() * size_of(after.dtype);
    if (bytes && before.data != after.data) copies.push_back({before.data, after.data, bytes});
  }
  return copies;
}

}  // namespace

Work make_work(const Call& call, const CallSpec& spec) {
  check_settings(call, spec);
  Coverage coverage(call);
  std::vector<StridedSlice> strided;
  std::vector<int64_t> ends;
  strided.reserve(spec.slices.size());
  int first_layout_dim = 0;
  for (const SliceSpec& slice : spec.slices) {
    const SliceContext context = context_of(spec.slices, ends);
    StridedSlice read = read_slice(call, spec, slice, context);
    const int own_layout_dim = static_cast<int>(read.dimensions.size()) + 1 + kLayoutDims;
    require(ends.empty() || own_layout_dim == first_layout_dim, "the slices differ in rank");
    first_layout_dim = own_layout_dim;
    const int64_t tokens = read.dimensions[first_layout_dim + spec.sequence_dim].size;
    ends.push_back(context.first_token + tokens);
    require(ends.back() <= INT32_MAX, "the joined sequence is too long");

    int64_t elements = read.job.width;
    for (const Dimension& dimension : read.dimensions) elements *= dimension.size;
    const auto cover = [&](Field view, const HeadRange& range) {
      if (slice.has(view))
        coverage.add({slice.buffers[view], range, slice.heads, context.first_token, tokens, elements});
    };
    if (slice.cache) coverage.add_cache(slice.buffers[kTarget]), coverage.add_cache(slice.cache->scales);
    if (!slice.cache) cover(kTarget, slice.target);
    cover(kSavedProduct, slice.saved_range());
    for (const Field sums : {kWeightSums, kBiasSums}) coverage.add_part(slice.buffers[sums], context.slot_parts);
    if (elements) strided.push_back(std::move(read));
  }

  Work work;
  for (const TotalSpec& total : spec.totals) {
    work.totals.push_back(read_total(call, total));
    coverage.add_part(total.total, 1);
  }
  coverage.require_whole();
  work.copies = copies_of_caches(call, spec);
  work.jobs = make_jobs(std::move(strided), first_layout_dim + static_cast<int>(spec.group_dim));
  return work;
}

}  // namespace jax_rope
