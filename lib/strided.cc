#include "strided.h"

#include <algorithm>
#include <utility>

namespace jax_rope {
namespace {

constexpr int kHeadRoles = kCacheScale + 1;

// Kernels take several tokens at a time along dimension 0, so it should be at least this long.
constexpr int64_t kShortDimension = 16;

// Heads share their token's angles, weights and gradient pool. Where those vary by head, heads count as
// tokens.
bool holds_heads(const Dimension& dimension) {
  return std::all_of(dimension.stride.begin() + kHeadRoles, dimension.stride.end(),
                     [](int64_t stride) { return stride == 0; });
}

void take_heads(Job& job, Dimension& groups, Dimension& inner) {
  const auto take = [](Dimension& from) { return holds_heads(from) ? std::exchange(from, {}) : Dimension{}; };
  Dimension outer = take(groups), within = take(inner);
  if (within.size == 1 || outer.size > INT32_MAX / within.size) {
    if (within.size != 1) inner = within;
    within = std::exchange(outer, {});
  }
  job.heads_in_group = static_cast<int32_t>(within.size);
  job.heads = static_cast<int32_t>(outer.size * within.size);
  for (int role = 0; role < kHeadRoles; ++role) {
    HeadView& view = static_cast<HeadView&>(view_of(job, static_cast<Role>(role)));
    view.head_stride = within.stride[role];
    view.group_gap = outer.stride[role] - within.size * within.stride[role];
  }
}

bool continues(const Dimension& inner, const Dimension& outer) {
  for (int role = 0; role < kRoles; ++role) {
    if (outer.stride[role] != inner.stride[role] * inner.size) return false;
  }
  return outer.size <= INT32_MAX / inner.size;
}

// Returns them innermost first.
std::vector<Dimension> merged(const std::vector<Dimension>& dimensions) {
  std::vector<Dimension> result;
  for (auto next = dimensions.rbegin(); next != dimensions.rend(); ++next) {
    if (next->size == 1) continue;
    if (!result.empty() && continues(result.back(), *next)) {
      result.back().size *= next->size;
    } else {
      result.push_back(*next);
    }
  }
  return result;
}

// Dimensions beyond `kTokenDims` come from nested `vmap` alone. Each of their indices gets its own job.
void append_each(Job job, const std::vector<Dimension>& dimensions, size_t rank, std::vector<Job>& jobs) {
  if (rank == kTokenDims) return jobs.push_back(job);
  const Dimension& outermost = dimensions[rank - 1];
  for (int64_t i = 0; i < outermost.size; ++i) {
    append_each(job, dimensions, rank - 1, jobs);
    for (int role = 0; role < kRoles; ++role)
      view_of(job, static_cast<Role>(role)).data += outermost.stride[role];
  }
}

}  // namespace

View& view_of(Job& job, Role role) {
  View* const views[kRoles] = {&job.source,         &job.target,      &job.norm_input, &job.cache_scale,
                               &job.frequencies,    &job.positions,   &job.offset,     &job.sequence_index,
                               &job.weight,         &job.cache_index, &job.cos,        &job.sin,
                               &job.weight_gradient};
  return *views[role];
}

void append_jobs(Job job, std::vector<Dimension> dimensions, int groups, int inner, std::vector<Job>& jobs) {
  take_heads(job, dimensions[groups], dimensions[inner]);
  dimensions = merged(dimensions);

  const auto summed = [](const Dimension& dimension) { return dimension.stride[kWeightGradient] == 0; };
  const auto first_kept = std::stable_partition(dimensions.begin(), dimensions.end(), summed);
  job.summed_dims = static_cast<int32_t>(std::min<int64_t>(first_kept - dimensions.begin(), kTokenDims));
  if (job.summed_dims > 1 && dimensions[0].size < kShortDimension) {
    const auto shorter = [](const Dimension& a, const Dimension& b) { return a.size < b.size; };
    std::swap(dimensions[0],
              *std::max_element(dimensions.begin(), dimensions.begin() + job.summed_dims, shorter));
  }

  dimensions.resize(std::max<size_t>(dimensions.size(), kTokenDims));
  for (int d = 0; d < kTokenDims; ++d) {
    job.extent[d] = static_cast<int32_t>(dimensions[d].size);
    for (int role = 0; role < kRoles; ++role) {
      view_of(job, static_cast<Role>(role)).stride[d] = dimensions[d].stride[role];
    }
  }
  append_each(job, dimensions, dimensions.size(), jobs);
}

}  // namespace jax_rope
