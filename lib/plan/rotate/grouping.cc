// Decides which jobs share a launch, so that their angles are computed only once.
#include "plan/fields.h"
#include "plan/rotate/plan.h"

namespace jax_rope::cuda {
namespace {

// Nested `vmap` can make thousands of jobs, and those that belong together are never far apart.
constexpr size_t kGroupsSearched = 32;

bool same_angles(const Job& first, const Job& second) {
  for (const Field field : kViews) {
    if (!contains(kAngleViews, field)) continue;
    const View &a = view_of(first, field), &b = view_of(second, field);
    if (a.data != b.data || !same_strides(a, b)) return false;
  }
  const bool same_heads = first.heads == second.heads && first.heads_in_group == second.heads_in_group;
  return first.angles.first_index == second.angles.first_index && (same_heads || !first.angles.vary_by_head());
}

bool can_share_launch(const std::vector<Job>& others, const Job& job) {
  const Job& first = first_rotated(others);
  const auto is_forward_only = [](const Job& other) { return other.cache || (other.norm && !other.backward); };
  const bool same_pass = std::none_of(others.begin(), others.end(), [&](const Job& other) {
    return (job.backward && is_forward_only(other)) || (other.backward && is_forward_only(job));
  });
  return others.size() < kMaxJobs && same_pass && job.source.dtype == first.source.dtype &&
         std::equal(job.extent, job.extent + kTokenDims, first.extent) &&
         (!job.span.dim || !first.span.dim || same_angles(job, first));
}

}  // namespace

std::vector<std::vector<Job>> group_into_launches(const std::vector<Job>& jobs) {
  std::vector<std::vector<Job>> groups;
  for (const Job& job : jobs) {
    if (job.span.dim == 0 && job.touches_only_span()) continue;
    const auto recent = groups.end() - std::min<size_t>(groups.size(), kGroupsSearched);
    const auto found =
        std::find_if(recent, groups.end(), [&](const auto& group) { return can_share_launch(group, job); });
    std::vector<Job>& group = found == groups.end() ? groups.emplace_back() : *found;
    group.reserve(std::min<size_t>(jobs.size(), kMaxJobs));
    // Jobs that only copy go last, since only the first jobs can have their weights folded.
    const auto is_copy = [](const Job& other) { return !other.norm && !other.span.dim; };
    group.insert(is_copy(job) ? group.end() : std::find_if(group.begin(), group.end(), is_copy), job);
  }
  return groups;
}

}  // namespace jax_rope::cuda
