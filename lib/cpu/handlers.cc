// The CPU's FFI handlers. Each cuts its call into pieces, which XLA's thread pool runs.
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
// Computing a position costs about as much as rotating this many elements.
constexpr int64_t kElementsPerPosition = 32;

// Threads take the pieces one by one. Whichever finishes the last one runs the finalisers.
struct WorkQueue {
  std::vector<std::function<void()>> pieces, finalisers;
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

  // `done` counts pieces, not threads, so that a call need not wait for a thread that wakes too late to help.
  void drain(ffi::CountDownPromise done) {
    for (size_t i; (i = taken++) < pieces.size();) {
      done.CountDown(catch_errors([&] {
        pieces[i]();
        if (++finished < pieces.size()) return;
        for (const auto& step : finalisers) step();
      }));
    }
  }
};

template <Work (*kRead)(Call&)>
void enqueue_rotate(Call& call, WorkQueue& queue) {
  const Work work = kRead(call);
  for (const Copy& copy : work.copies) memcpy(copy.to, copy.from, copy.bytes);
  for (const Job& job : work.jobs) queue.add(rotate, job, count_tasks(job), job.tokens() * job.heads * job.width);
  for (const GradientTotal& total : work.totals) queue.finalisers.push_back([total] { sum_slots(total); });
  ask_for_huge_pages(call);
}

template <auto kRead, auto kKernel>
void enqueue_positions(Call& call, WorkQueue& queue) {
  const auto problem = kRead(call);
  const int64_t tasks = problem.batch * problem.tokens;
  queue.add(kKernel, problem, tasks, tasks * kElementsPerPosition);
}

template <void (*kEnqueue)(Call&, WorkQueue&)>
ffi::Future handle(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results,
                   ffi::Dictionary attributes) {
  const auto queue = std::make_shared<WorkQueue>();
  const ffi::Error error = catch_errors([&] {
    Call call(args, results, attributes);
    kEnqueue(call, *queue);
  });
  if (error.failure()) queue->pieces.clear();

  ffi::CountDownPromise done(queue->pieces.size() + 1);
  ffi::Future future(done);
  const int64_t wanted = std::min<int64_t>(queue->elements / kElementsPerPiece, queue->pieces.size());
  for (int64_t i = 1; i < wanted && i < pool.num_threads(); ++i) pool.Schedule([=] { queue->drain(done); });
  queue->drain(done);
  done.CountDown(error);
  return future;
}

template <void (*kEnqueue)(Call&, WorkQueue&)>
XLA_FFI_Error* execute(XLA_FFI_CallFrame* frame) {
  static const auto* handler =
      ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs().To(handle<kEnqueue>).release();
  return handler->Call(frame);
}

}  // namespace

std::vector<Target> targets() {
  return {
      {"rotate", 1, execute<enqueue_rotate<read_rotate_v1>>},
      {"rotate", 2, execute<enqueue_rotate<read_rotate_v2>>},
      {"packed_positions", 1, execute<enqueue_positions<read_packed_call, packed_positions>>},
      {"grid_positions", 1, execute<enqueue_positions<read_grid_call, grid_positions>>},
  };
}

}  // namespace jax_rope::cpu
