#include <atomic>
#include <functional>
#include <memory>

#include "cpu/huge_pages.h"
#include "cpu/kernels.h"
#include "ffi/call_spec.h"
#include "ffi/position_calls.h"
#include "ffi/targets.h"

namespace jax_rope::cpu {
namespace {

// Below this many elements, waking another thread costs more than it saves.
constexpr int64_t kElementsPerPiece = 1 << 17;
constexpr int64_t kMaxPieces = 256;
// Finding a position costs about as much as turning this many elements.
constexpr int64_t kElementsPerPosition = 32;

// Pieces that threads take in turn. Whichever thread finishes the last one runs the closing steps.
struct Schedule {
  std::vector<std::function<void()>> pieces, closing;
  int64_t elements = 0;
  std::atomic<size_t> taken = 0, finished = 0;

  template <class Problem>
  void add(void (*kernel)(const Problem&, int64_t, int64_t), const Problem& problem, int64_t tasks, int64_t size) {
    const auto shared = std::make_shared<const Problem>(problem);
    const int64_t step = ceil_div(tasks, std::clamp<int64_t>(size / kElementsPerPiece, 1, kMaxPieces));
    for (int64_t first = 0; first < tasks; first += step) {
      pieces.push_back([=] { kernel(*shared, first, std::min(first + step, tasks)); });
    }
    elements += size;
  }

  // Counts pieces, and not threads, so that a call need not wait for a thread that wakes too late to help.
  void help(ffi::CountDownPromise done) {
    for (size_t i; (i = taken++) < pieces.size();) {
      done.CountDown(catch_errors([&] {
        pieces[i]();
        if (++finished < pieces.size()) return;
        for (const auto& step : closing) step();
      }));
    }
  }
};

// A result that reuses an operand's memory is in place already, and may be a whole cache.
void prepare_fresh_results(const Call& call) {
  for (size_t i = 0; i < call.results.size(); ++i) {
    const ffi::AnyBuffer result = **call.results.get<ffi::AnyBuffer>(i);
    bool fresh = true;
    for (size_t j = 0; j < call.args.size(); ++j) {
      const auto operand = call.args.get<ffi::AnyBuffer>(j);
      fresh &= !operand.has_value() || operand->untyped_data() != result.untyped_data();
    }
    if (fresh) ask_for_huge_pages(result.untyped_data(), result.size_bytes());
  }
}

template <Work (*kRead)(Call&)>
void plan_rotate(Call& call, Schedule& schedule) {
  const Work work = kRead(call);
  for (const Copy& copy : work.copies) memcpy(copy.to, copy.from, copy.bytes);
  for (const Job& job : work.jobs) schedule.add(rotate, job, count_tasks(job), job.tokens() * job.heads * job.width);
  for (const Total& total : work.totals) schedule.closing.push_back([total] { add_up(total); });
  prepare_fresh_results(call);
}

template <auto kRead, auto kKernel>
void plan_positions(Call& call, Schedule& schedule) {
  const auto problem = kRead(call);
  const int64_t tasks = problem.batch * problem.tokens;
  schedule.add(kKernel, problem, tasks, tasks * kElementsPerPosition);
}

template <void (*kPlan)(Call&, Schedule&)>
ffi::Future handle(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results,
                   ffi::Dictionary attributes) {
  const auto schedule = std::make_shared<Schedule>();
  const ffi::Error error = catch_errors([&] {
    Call call(args, results, attributes);
    kPlan(call, *schedule);
  });
  if (error.failure()) schedule->pieces.clear();

  ffi::CountDownPromise done(schedule->pieces.size() + 1);
  ffi::Future future(done);
  const int64_t wanted = std::min<int64_t>(schedule->elements / kElementsPerPiece, schedule->pieces.size());
  for (int64_t i = 1; i < wanted && i < pool.num_threads(); ++i) pool.Schedule([=] { schedule->help(done); });
  schedule->help(done);
  done.CountDown(error);
  return future;
}

template <void (*kPlan)(Call&, Schedule&)>
XLA_FFI_Error* execute(XLA_FFI_CallFrame* frame) {
  static const auto* handler =
      ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs().To(handle<kPlan>).release();
  return handler->Call(frame);
}

}  // namespace

std::vector<Target> targets() {
  return {
      {"rotate", 1, execute<plan_rotate<read_rotate_v1>>},
      {"rotate", 2, execute<plan_rotate<read_rotate_v2>>},
      {"packed_positions", 1, execute<plan_positions<read_packed_call, packed_positions>>},
      {"grid_positions", 1, execute<plan_positions<read_grid_call, grid_positions>>},
  };
}

}  // namespace jax_rope::cpu
