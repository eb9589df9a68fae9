#include "handlers.h"

#include <atomic>
#include <functional>
#include <memory>

#include "cpu/kernels.h"
#include "position_calls.h"
#include "rotate_call.h"

namespace jax_rope::cpu {
namespace {

// Below this many elements, waking another thread costs more than it saves.
constexpr int64_t kElementsPerPiece = 1 << 17;
// Finding a position costs about as much as turning this many elements.
constexpr int64_t kElementsPerPosition = 32;

using Pieces = std::vector<std::function<void()>>;

template <class Problem>
void add_pieces(Pieces& pieces, void (*kernel)(const Problem&, int64_t, int64_t), const Problem& problem,
                int64_t tasks, int64_t elements) {
  const auto shared = std::make_shared<const Problem>(problem);
  const int64_t step = ceil_div(tasks, std::clamp<int64_t>(elements / kElementsPerPiece, 1, 256));
  for (int64_t first = 0; first < tasks; first += step) {
    pieces.push_back([=] { kernel(*shared, first, std::min(first + step, tasks)); });
  }
}

// `plan` fills in the pieces and returns how many elements they cover. Threads then take them in turn, this
// one too.
template <class Plan>
ffi::Future run(ffi::ThreadPool pool, const Plan& plan) {
  struct Queue {
    Pieces pieces;
    std::atomic<size_t> next = 0;
  };
  const auto queue = std::make_shared<Queue>();
  int64_t elements = 0;
  const ffi::Error error = catch_errors([&] { elements = plan(queue->pieces); });
  const int64_t wanted = error.success() ? elements / kElementsPerPiece / 2 : 1;
  const int64_t threads = wanted > 1 ? std::clamp<int64_t>(pool.num_threads(), 1, wanted) : 1;

  ffi::CountDownPromise done(threads);
  ffi::Future future(done);
  const auto work = [queue, done]() mutable {
    done.CountDown(catch_errors([&] {
      for (size_t i; (i = queue->next++) < queue->pieces.size();) queue->pieces[i]();
    }));
  };
  if (error.failure()) {
    done.CountDown(error);
    return future;
  }
  for (int64_t i = 1; i < threads; ++i) pool.Schedule(std::function<void()>(work));
  std::function<void()>{work}();
  return future;
}

ffi::Future handle_rotate(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results,
                          ffi::Dictionary attributes) {
  return run(pool, [&](Pieces& pieces) {
    int64_t total = 0;
    for (const Job& job : read_rotate_call({args, results, attributes})) {
      const int64_t elements = job.tokens() * job.heads * job.width;
      add_pieces(pieces, rotate, job, count_tasks(job), elements);
      total += elements;
    }
    return total;
  });
}

template <auto kRead, auto kKernel>
ffi::Future handle_positions(ffi::ThreadPool pool, ffi::RemainingArgs args, ffi::RemainingRets results,
                             ffi::Dictionary attributes) {
  return run(pool, [&](Pieces& pieces) {
    const auto problem = kRead({args, results, attributes});
    const int64_t tasks = problem.batch * problem.tokens;
    add_pieces(pieces, kKernel, problem, tasks, tasks * kElementsPerPosition);
    return tasks * kElementsPerPosition;
  });
}

auto binding() { return ffi::Ffi::Bind().Ctx<ffi::ThreadPool>().RemainingArgs().RemainingRets().Attrs(); }

constexpr auto handle_packed = handle_positions<read_packed_call, packed_positions>;
constexpr auto handle_grid = handle_positions<read_grid_call, grid_positions>;

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxRopeRotate, handle_rotate, binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxRopePackedPositions, handle_packed, binding());
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxRopeGridPositions, handle_grid, binding());

}  // namespace jax_rope::cpu
