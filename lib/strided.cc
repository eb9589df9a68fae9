#include "strided.h"

#include <algorithm>
#include <utility>

namespace jax_rope {
namespace {

constexpr int kHeadRoles = kCacheScale + 1;

// Kernels take several tokens at a time along dimension 0, so it should be at least this long.
constexpr int64_t kShortDimension = 16;

using Streams = std::vector<StridedStream>;

template <class Predicate>
bool for_all(const Streams& streams, const Predicate& holds) {
  return std::all_of(streams.begin(), streams.end(), [&](const auto& stream) { return holds(stream.dimensions); });
}

// Heads share their token's angles, weights and gradient pool. Where those vary by head, heads count as tokens.
bool holds_heads(const Streams& streams, int d) {
  return for_all(streams, [&](const auto& dimensions) {
    const auto& stride = dimensions[d].stride;
    return std::all_of(stride.begin() + kHeadRoles, stride.end(), [](int64_t bytes) { return bytes == 0; });
  });
}

void set_heads(Job& job, Dimension outer, Dimension within) {
  if (within.size == 1) within = std::exchange(outer, {});
  job.heads_in_group = static_cast<int32_t>(within.size);
  job.heads = static_cast<int32_t>(outer.size * within.size);
  for (int role = 0; role < kHeadRoles; ++role) {
    HeadView& view = static_cast<HeadView&>(view_of(job, static_cast<Role>(role)));
    view.head_stride = within.stride[role];
    view.group_gap = outer.size == 1 ? 0 : outer.stride[role] - within.size * within.stride[role];
  }
}

// A short batch just outside the heads, as in "sbhd". Counted as tokens, it would be read with gaps.
bool batch_joins_heads(const Streams& streams, int groups, int inner) {
  return groups + 1 == inner && holds_heads(streams, groups - 1) && holds_heads(streams, groups) &&
         for_all(streams, [&](const auto& dimensions) {
           return dimensions[groups - 1].size < kShortDimension &&
                  dimensions[groups].size < INT32_MAX / kShortDimension && dimensions[inner].size == 1;
         });
}

void take_heads(Streams& streams, int groups) {
  int inner = static_cast<int>(streams[0].dimensions.size()) - 1;
  if (batch_joins_heads(streams, groups, inner)) --groups, --inner;
  const bool take_groups = holds_heads(streams, groups), take_inner = holds_heads(streams, inner);
  for (auto& [job, dimensions] : streams) {
    set_heads(job, take_groups ? std::exchange(dimensions[groups], {}) : Dimension{},
              take_inner ? std::exchange(dimensions[inner], {}) : Dimension{});
  }
}

bool continues(const Dimension& inner, const Dimension& outer) {
  for (int role = 0; role < kRoles; ++role) {
    if (outer.stride[role] != inner.stride[role] * inner.size) return false;
  }
  return outer.size <= INT32_MAX / inner.size;
}

// Folds dimensions into their inner neighbours, and returns the numbers of those that are left, innermost first.
std::vector<int> merge(Streams& streams) {
  std::vector<int> left;
  for (int d = static_cast<int>(streams[0].dimensions.size()) - 1; d >= 0; --d) {
    if (for_all(streams, [&](const auto& dimensions) { return dimensions[d].size == 1; })) continue;
    if (!left.empty() && for_all(streams, [&](const auto& all) { return continues(all[left.back()], all[d]); })) {
      for (StridedStream& stream : streams) stream.dimensions[left.back()].size *= stream.dimensions[d].size;
    } else {
      left.push_back(d);
    }
  }
  return left;
}

// Puts first the dimensions that weights' gradients are summed over, and returns their count.
int put_summed_first(const Streams& streams, std::vector<int>& order) {
  const auto summed = [&](int d) {
    return for_all(streams, [&](const auto& dimensions) { return dimensions[d].stride[kWeightGradient] == 0; });
  };
  const int count =
      std::min<int>(std::stable_partition(order.begin(), order.end(), summed) - order.begin(), kTokenDims);
  const auto size = [&](int d) { return streams[0].dimensions[d].size; };
  if (count > 1 && size(order[0]) < kShortDimension) {
    std::swap(order[0],
              *std::max_element(order.begin(), order.begin() + count, [&](int a, int b) { return size(a) < size(b); }));
  }
  return count;
}

// Dimensions beyond `kTokenDims` come from nested `vmap` alone. Each of their indices gets its own job.
void append_each(Job job, const std::vector<Dimension>& dimensions, size_t rank, std::vector<Job>& jobs) {
  if (rank == kTokenDims) return jobs.push_back(job);
  const Dimension& outermost = dimensions[rank - 1];
  for (int64_t i = 0; i < outermost.size; ++i) {
    append_each(job, dimensions, rank - 1, jobs);
    for (int role = 0; role < kRoles; ++role) view_of(job, static_cast<Role>(role)).data += outermost.stride[role];
  }
}

}  // namespace

View& view_of(Job& job, Role role) {
  View* const views[kRoles] = {&job.source,    &job.target, &job.norm_input,      &job.cache_scale, &job.frequencies,
                               &job.positions, &job.offset, &job.sequence_index,  &job.weight,      &job.cache_index,
                               &job.cos,       &job.sin,    &job.weight_gradient, &job.weight_total};
  return *views[role];
}

std::vector<Job> make_jobs(Streams streams, int groups) {
  std::vector<Job> jobs;
  if (streams.empty()) return jobs;
  take_heads(streams, groups);
  std::vector<int> order = merge(streams);
  const int summed_dims = put_summed_first(streams, order);

  jobs.reserve(streams.size());
  for (auto& [job, dimensions] : streams) {
    std::vector<Dimension> ordered(std::max<size_t>(order.size(), kTokenDims));
    for (size_t d = 0; d < order.size(); ++d) ordered[d] = dimensions[order[d]];
    job.summed_dims = summed_dims;
    for (int d = 0; d < kTokenDims; ++d) {
      job.extent[d] = static_cast<int32_t>(ordered[d].size);
      for (int role = 0; role < kRoles; ++role)
        view_of(job, static_cast<Role>(role)).stride[d] = ordered[d].stride[role];
    }
    append_each(job, ordered, ordered.size(), jobs);
  }
  return jobs;
}

}  // namespace jax_rope
