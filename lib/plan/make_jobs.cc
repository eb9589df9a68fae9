// Reduces a call's dimensions to heads and at most `kTokenDims` token dimensions.
#include "plan/make_jobs.h"

#include <algorithm>
#include <utility>

namespace jax_rope {
namespace {

// Kernels take several tokens at a time along dimension 0, so it should be at least this long.
constexpr int64_t kShortDimension = 16;

// With fewer heads than this, computing their shared angles takes too much of the time.
constexpr int64_t kEnoughHeads = 4;

constexpr Fields kParameters = ~set_of({kSource, kTarget, kNormInput, kCacheScale});

using Slices = std::vector<StridedSlice>;

template <class Predicate>
bool for_all(const Slices& slices, const Predicate& holds) {
  return std::all_of(slices.begin(), slices.end(), [&](const auto& slice) { return holds(slice.dimensions); });
}

bool is_constant(const Dimension& dimension, Fields views) {
  return std::none_of(std::begin(kViews), std::end(kViews),
                      [&](Field view) { return contains(views, view) && dimension.stride[view]; });
}

bool is_summed(const Dimension& dimension) { return is_constant(dimension, set_of({kWeightSums, kBiasSums})); }

bool any_norm(const Slices& slices) {
  return std::any_of(slices.begin(), slices.end(), [](const auto& slice) { return static_cast<bool>(slice.job.norm); });
}

// Heads gain from sharing their angles. Those that share none count as tokens, unless a norm may cover several.
bool holds_heads(const Slices& slices, int d) {
  return any_norm(slices) ||
         for_all(slices, [&](const auto& dimensions) { return is_constant(dimensions[d], kAngleViews); });
}

// A job's gradient sums over all its heads or none. So groups that each have a gradient of their own count as tokens.
bool groups_keep_sums(const Slices& slices, int groups, int inner) {
  return !for_all(slices, [&](const auto& dimensions) {
    return is_summed(dimensions[groups]) || !is_summed(dimensions[inner]) || dimensions[inner].size == 1;
  });
}

void set_heads(Job& job, Dimension outer, Dimension within) {
  if (within.size == 1) within = std::exchange(outer, {});
  job.heads_in_group = static_cast<int32_t>(within.size);
  job.heads = static_cast<int32_t>(outer.size * within.size);
  for (const Field field : kViews) {
    View& view = view_of(job, field);
    view.head_stride = within.stride[field];
    view.group_gap = outer.size == 1 ? 0 : outer.stride[field] - within.size * within.stride[field];
  }
}

// A batch whose sequences share their angles may count as groups of heads. That pays where heads are few and sequences
// long, and for a short batch just outside the heads, as in "sbhd", where tokens would be read with gaps.
bool batch_counts_as_heads(const Slices& slices, int batch, int heads, int unused) {
  return std::all_of(slices.begin(), slices.end(), [&](const StridedSlice& slice) {
    const std::vector<Dimension>& dimensions = slice.dimensions;
    const int64_t sequences = dimensions[batch].size, count = dimensions[heads].size;
    const auto is_longer = [&](const Dimension& other) { return other.size > sequences; };
    const bool few = count < kEnoughHeads && std::any_of(dimensions.begin(), dimensions.end(), is_longer);
    const bool adjacent = sequences < kShortDimension && batch + 1 == heads && heads + 1 == unused;
    return !slice.job.matmul && !slice.job.norm.all_heads && is_constant(dimensions[batch], kParameters) &&
           is_constant(dimensions[heads], kParameters) && dimensions[unused].size == 1 && sequences > 1 &&
           count < INT32_MAX / sequences && (few || adjacent);
  });
}

// The dimensions that may hold a job's groups, and the heads inside them.
std::pair<int, int> head_dimensions(const Slices& slices, int groups) {
  const int inner = static_cast<int>(slices[0].dimensions.size()) - 1;
  for (int batch = inner - 1; batch >= 0; --batch) {
    if (batch == groups) continue;
    if (batch_counts_as_heads(slices, batch, groups, inner)) return {batch, groups};
    if (batch_counts_as_heads(slices, batch, inner, groups)) return {batch, inner};
  }
  return {groups, inner};
}

void extract_heads(Slices& slices, int group_dim) {
  const auto [groups, inner] = head_dimensions(slices, group_dim);
  const bool take_groups = holds_heads(slices, groups) && !groups_keep_sums(slices, groups, inner);
  const bool take_inner = holds_heads(slices, inner);
  for (auto& [job, dimensions] : slices) {
    set_heads(job, take_groups ? std::exchange(dimensions[groups], {}) : Dimension{},
              take_inner ? std::exchange(dimensions[inner], {}) : Dimension{});
  }
}

bool can_coalesce(const Dimension& inner, const Dimension& outer) {
  for (const Field field : kViews) {
    if (outer.stride[field] != inner.stride[field] * inner.size) return false;
  }
  return outer.size <= INT32_MAX / inner.size;
}

// Merges dimensions into their inner neighbours, and returns the numbers of those that are left, innermost first.
std::vector<int> coalesce(Slices& slices) {
  std::vector<int> left;
  for (int d = static_cast<int>(slices[0].dimensions.size()) - 1; d >= 0; --d) {
    if (for_all(slices, [&](const auto& dimensions) { return dimensions[d].size == 1; })) continue;
    if (!left.empty() && for_all(slices, [&](const auto& all) { return can_coalesce(all[left.back()], all[d]); })) {
      for (StridedSlice& slice : slices) slice.dimensions[left.back()].size *= slice.dimensions[d].size;
    } else {
      left.push_back(d);
    }
  }
  return left;
}

// Puts first the dimensions that gradients are summed over, and returns their count.
int put_summed_first(const Slices& slices, std::vector<int>& order) {
  const auto summed = [&](int d) {
    return for_all(slices, [&](const auto& dimensions) { return is_summed(dimensions[d]); });
  };
  const int count =
      std::min<int>(std::stable_partition(order.begin(), order.end(), summed) - order.begin(), kTokenDims);
  const auto size = [&](int d) { return slices[0].dimensions[d].size; };
  if (count > 1 && size(order[0]) < kShortDimension) {
    std::swap(order[0],
              *std::max_element(order.begin(), order.begin() + count, [&](int a, int b) { return size(a) < size(b); }));
  }
  return count;
}

// A matmul's tokens span at most two dimensions, along which they share the weights.
size_t count_matmul_dims(const Slices& slices, const std::vector<int>& order) {
  const auto shares_layer = [&](int d) {
    constexpr Fields kPerToken =
        kAngleViews | set_of({kSource, kTarget, kSavedProduct, kCacheIndex, kCacheLayer, kCacheStep, kCacheScale});
    return for_all(slices, [&](const auto& dimensions) { return is_constant(dimensions[d], ~kPerToken); });
  };
  return std::min<size_t>(2, std::find_if_not(order.begin(), order.end(), shares_layer) - order.begin());
}

// Dimensions beyond the first `kept` come from `vmap` alone. Each of their indices gets its own job.
void append_jobs(Job job, const std::vector<Dimension>& dimensions, size_t kept, size_t rank, std::vector<Job>& jobs) {
  if (rank == kept) return jobs.push_back(job);
  const Dimension& outermost = dimensions[rank - 1];
  for (int64_t i = 0; i < outermost.size; ++i) {
    append_jobs(job, dimensions, kept, rank - 1, jobs);
    for (const Field field : kViews) view_of(job, field).data += outermost.stride[field];
  }
}

}  // namespace

std::vector<Job> make_jobs(Slices slices, int groups) {
  std::vector<Job> jobs;
  if (slices.empty()) return jobs;
  extract_heads(slices, groups);
  std::vector<int> order = coalesce(slices);
  const bool is_matmul = static_cast<bool>(slices[0].job.matmul);
  const int summed_dims = is_matmul ? 0 : put_summed_first(slices, order);
  const size_t kept = is_matmul ? count_matmul_dims(slices, order) : kTokenDims;

  jobs.reserve(slices.size());
  for (auto& [job, dimensions] : slices) {
    std::vector<Dimension> ordered(std::max<size_t>(order.size(), kTokenDims));
    for (size_t d = 0; d < order.size(); ++d) ordered[d] = dimensions[order[d]];
    job.backward.summed_dims = summed_dims;
    std::fill_n(job.extent, kTokenDims, 1);
    for (size_t d = 0; d < kept; ++d) {
      job.extent[d] = static_cast<int32_t>(ordered[d].size);
      for (const Field field : kViews) view_of(job, field).stride[d] = ordered[d].stride[field];
    }
    append_jobs(job, ordered, kept, ordered.size(), jobs);
  }
  return jobs;
}

}  // namespace jax_rope
