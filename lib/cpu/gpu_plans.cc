// Says how an H100 would run a call, so that a machine with no GPU can test the readers and the planners.
//
// These handlers take the calls of the CUDA module's. They read no buffer, and fail with the plan as their message, in
// JSON: a list with an entry for each launch.
#include "ffi/call_spec.h"
#include "ffi/targets.h"
#include "plan/project/plan.h"
#include "plan/rotate/plan.h"

namespace jax_rope::cpu {
namespace {

constexpr cuda::Gpu kH100{132, 64 << 10, 228 << 10, 227 << 10};

struct Json {
  std::string text;

  Json(int64_t number) : text(std::to_string(number)) {}
  Json(const std::vector<Json>& items) {
    for (const Json& item : items) text += (text.empty() ? "" : ",") + item.text;
    text = "[" + text + "]";
  }
  Json(std::initializer_list<std::pair<std::string, Json>> fields) {
    for (const auto& [name, value] : fields) text += (text.empty() ? "\"" : ",\"") + name + "\":" + value.text;
    text = "{" + text + "}";
  }
};

std::vector<Json> describe_rotation(const Work& work) {
  std::vector<Json> launches;
  cuda::Launch launch;
  for (const auto& jobs : cuda::group_into_launches(work.jobs)) {
    const cuda::LaunchConfig config = cuda::plan_launch(jobs, kH100, launch);
    launches.push_back({{"kernel", static_cast<int>(config.kernel)},
                        {"features", config.features},
                        {"separate_jobs", launch.separate_jobs},
                        {"blocks", config.grid[0]},
                        {"vector_bytes", config.vector_bytes}});
  }
  return launches;
}

std::vector<Json> describe(const projection::Problem& problem) {
  std::vector<Json> projections;
  for (int i = 0; i < problem.count; ++i) {
    const projection::Projection& own = problem.projections[i];
    projections.push_back({{"width", own.width},
                           {"run", own.weight.columns.run},
                           {"stride", own.weight.columns.stride},
                           {"weight_head_bytes", own.weight.head_bytes},
                           {"weight_row_bytes", own.weight.row_bytes},
                           {"saved_row_bytes", own.saved.row_bytes}});
  }
  return projections;
}

Json describe(const projection::PersistentPlan& plan) {
  using namespace projection;
  std::vector<Json> tiles;
  for (int32_t block = 0; block < plan.schedule.tiles() * kClusterBlocks; ++block) {
    const auto find = plan.build == Build::kPingPong ? block_tile<PingPong> : block_tile<Cooperative>;
    const BlockTile tile = find(plan, block / kClusterBlocks, block % kClusterBlocks);
    tiles.push_back(std::vector<Json>{tile.projection, tile.token, tile.slabs * kSlabRows, tile.column});
  }
  return {{"ping_pong", plan.build == Build::kPingPong}, {"general", plan.build == Build::kGeneral}, {"tiles", tiles}};
}

Json describe(const projection::SplitKPlan& plan) {
  return {{"splits", plan.splits},
          {"stages", plan.stages},
          {"rows", plan.rows},
          {"token_tiles", plan.token_tiles},
          {"column_tiles", plan.columns.count},
          {"shared_bytes", plan.shared_bytes()}};
}

std::vector<Json> describe_projection(const Work& work) {
  std::vector<Json> launches;
  const auto add = [&](const auto& plan) {
    const bool split_k = std::is_same_v<decltype(plan), const projection::SplitKPlan&>;
    launches.push_back({{split_k ? "split_k" : "persistent", describe(plan)},
                        {"tokens", plan.problem.tokens},
                        {"head_dim", plan.problem.head_dim},
                        {"k_major", plan.problem.k_major},
                        {"projections", describe(plan.problem)}});
  };
  for (const projection::Plan& plan : projection::plan_launches(work.jobs, kH100.multiprocessors))
    std::visit(add, plan);
  return launches;
}

template <auto kRead, auto kDescribe>
XLA_FFI_Error* answer(XLA_FFI_CallFrame* frame) {
  constexpr auto run = [](ffi::RemainingArgs args, ffi::RemainingRets results, ffi::Dictionary attributes) {
    return catch_errors([&] {
      Call call(args, results, attributes);
      call.has_placeholders = true;
      require(false, "the plan is ", Json(kDescribe(kRead(call))).text);
    });
  };
  static const auto* handler = ffi::Ffi::Bind().RemainingArgs().RemainingRets().Attrs().To(run).release();
  return handler->Call(frame);
}

}  // namespace

std::vector<Target> gpu_plans() {
  return {
      {"rotate", 2, answer<read_rotate_v2, describe_rotation>},
      {"project", 1, answer<read_project_v1, describe_projection>},
      {"project", 2, answer<read_project_v2, describe_projection>},
  };
}

}  // namespace jax_rope::cpu
