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
                        {"vector_bytes", config.vector_bytes}});
  }
  return launches;
}

std::vector<Json> describe_projection(const Work& work) {
  using namespace projection;
  std::vector<Json> launches;
  for (const Plan& plan : plan_launches(work.jobs, kH100.multiprocessors)) {
    std::vector<Json> projections, tiles;
    for (int i = 0; i < plan.problem.count; ++i) {
      const Projection& own = plan.problem.projections[i];
      projections.push_back({{"width", own.result.width},
                             {"run", own.columns.run},
                             {"stride", own.columns.stride},
                             {"weight_row_bytes", own.weight.row_bytes},
                             {"saved_row_bytes", own.saved.row_bytes}});
    }
    for (int32_t block = 0; block < plan.schedule.tiles() * kClusterBlocks; ++block) {
      const auto find = plan.ping_pong ? block_tile<PingPong> : block_tile<Cooperative>;
      const BlockTile tile = find(plan, block / kClusterBlocks, block % kClusterBlocks);
      tiles.push_back(std::vector<Json>{tile.projection, tile.token, tile.slabs * kSlabRows, tile.column});
    }
    launches.push_back({{"ping_pong", plan.ping_pong},
                        {"tokens", plan.problem.tokens},
                        {"head_dim", plan.problem.head_dim},
                        {"projections", projections},
                        {"tiles", tiles}});
  }
  return launches;
}

template <auto kRead, auto kDescribe>
XLA_FFI_Error* describe(XLA_FFI_CallFrame* frame) {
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
      {"rotate", 2, describe<read_rotate_v2, describe_rotation>},
      {"project", 1, describe<read_project_v1, describe_projection>},
      {"project", 2, describe<read_project_v2, describe_projection>},
  };
}

}  // namespace jax_rope::cpu
