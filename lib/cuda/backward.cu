// The tiled backward kernel, for a norm and rotation. A thread steps through the tokens of one head while `cp.async`
// brings the next few into shared memory. It accumulates the weight's and bias's gradients in registers. The order of
// every sum is fixed, so each run gives the same bits.
#include "cuda/coefficients.cuh"
#include "cuda/copy_pipeline.cuh"
#include "cuda/find_build.cuh"
#include "cuda/reduce.cuh"

namespace jax_rope::cuda {
namespace {

// Of the tiles that add to one gradient, a block takes every `blocks_per_gradient`th.
struct TileRange {
  uint32_t block, first, end;

  __device__ __forceinline__ explicit TileRange(const Launch& launch) : block(blockIdx.x % launch.blocks_per_gradient) {
    const uint32_t start = blockIdx.x / launch.blocks_per_gradient * launch.tiles_per_gradient;
    first = start + block, end = start + launch.tiles_per_gradient;
  }
};

__device__ __forceinline__ Tile tile_at(const Launch& launch, uint32_t number) {
  const uint32_t head_tile = number % launch.head_tiles.value, token_tile = number / launch.head_tiles.value;
  const uint32_t outer = token_tile / launch.tiles[0];
  return Tile(launch, {{token_tile % launch.tiles[0], outer % launch.tiles[1], outer / launch.tiles[1]}}, head_tile);
}

template <class Vec, Features kFeatures>
class BackwardPass {
  static constexpr bool kCrossesWarps = kFeatures & kCrossWarp, kByHead = kFeatures & kHeadAngles;
  static constexpr bool kMayCenter = kFeatures & kLayerNorm, kMaySeparate = supports_separate_backward(kFeatures);
  static constexpr int kStages = pipeline_stages(kFeatures);
  using Values = FloatFragment<Vec::kSize>;

 public:
  __device__ __forceinline__ BackwardPass(const Launch& launch, const TiledJob& job)
      : launch_(launch), job_(job), lane_(launch, job), tiles_(launch), pipeline_(launch), reducer_(launch, job) {}

  // The copies run ahead into the next tile, so memory stays busy while its angles are computed.
  __device__ __forceinline__ void run() {
    seek(tiles_.first);
#pragma unroll 1
    for (int stage = 0; stage < kStages; ++stage) start_copy();
    read_weights(tile_at(launch_, tiles_.first));
#pragma unroll 1
    for (uint32_t number = tiles_.first; number < tiles_.end; number += launch_.blocks_per_gradient) {
      const Tile tile = tile_at(launch_, number);
      if (!kMaySeparate || !launch_.separate_jobs || job_.span_lanes) {
        __syncthreads();  // Every thread has now finished with the last tile's coefficients.
        fill_coefficients<Vec, kFeatures, 4>(launch_, tile);
        __syncthreads();
      }
      run_tile(tile);
    }
    pipeline_.wait_for_all();
    write_sums(job_.backward.weight_sums, weight_gradient_);
    if (kFeatures & kLayerNorm) write_sums(job_.backward.bias_sums, bias_gradient_);
  }

 private:
  // How many of the tile's tokens this thread's head has.
  __device__ __forceinline__ uint32_t tokens_of(const Tile& tile, const ThreadHead& head) const {
    return head.exists && lane_.token < job_.parallel_tokens ? tile.tokens : 0;
  }

  __device__ __forceinline__ uint32_t start_of(const TiledView& view, const Tile& tile, Head head) const {
    return tile.offset(view.stride, lane_.token) + view.head_offset(head);
  }

  // Points the copies at the start of a tile.
  __device__ __forceinline__ void seek(uint32_t number) {
    if (number >= tiles_.end) return void((next_.tokens_left = INT32_MAX, next_.own_left = 0));
    const Tile tile = tile_at(launch_, number);
    const ThreadHead head(job_, tile, lane_, 0, 1);
    next_ = {number, start_of(job_.source, tile, head), start_of(job_.backward.input, tile, head),
             static_cast<int32_t>(tile.tokens), static_cast<int32_t>(tokens_of(tile, head) - lane_.token)};
  }

  __device__ __forceinline__ void start_copy() {
    const TiledView &source = job_.source, &input = job_.backward.input;
    pipeline_.start_copy(0, source.data, next_.source, lane_, next_.own_left > 0);
    if (input.data) pipeline_.start_copy(1, input.data, next_.input, lane_, next_.own_left > 0);
    pipeline_.commit_stage();
    const uint32_t step = job_.parallel_tokens;
    next_.source += step * source.stride.along[0], next_.input += step * input.stride.along[0];
    next_.own_left -= step;
    if ((next_.tokens_left -= step) <= 0) seek(next_.tile + launch_.blocks_per_gradient);
  }

  __device__ __forceinline__ void run_tile(const Tile& tile) {
    const ThreadHead head(job_, tile, lane_, 0, 1);
    const uint32_t step = job_.parallel_tokens, end = tokens_of(tile, head),
                   rows = kByHead ? launch_.angles.heads.value : 1;
    const uint32_t row = kByHead ? coefficient_row(launch_, lane_.token, head) : lane_.token;
    uint32_t coefficients =
        in_register(__cvta_generic_to_shared(coefficients_of<Vec>(launch_, row, lane_.coefficients)));
    const uint32_t coefficients_step = step * rows * launch_.row_vectors * coefficient_bytes(Vec::kSize);
    uint32_t to = start_of(job_.target, tile, head);
    const bool in_job = !kMaySeparate || warp_uniform(thread_in_job()) < job_.threads;
    const bool multiplies = kFeatures & kMultiply && job_.multiplies, changes = job_.norm.width || multiplies;
#pragma unroll 1
    for (uint32_t done = 0; done < tile.tokens; done += step) {
      const uint32_t token = done + lane_.token;
      const float multiplier = multiplies && token < end ? multiplier_of(job_, tile, token) : 1;
      pipeline_.wait_for_oldest();
      Fragment<Vec> fragment = pipeline_.read(0);
      if (in_job && (changes || job_.span_lanes)) {
        Values values(fragment);
        if (multiplies) values.each([&](float& x) { x *= multiplier; });
        pull_back(values, static_cast<const char*>(__cvta_shared_to_generic(coefficients)), tile, token, token < end);
        if (changes || lane_.in_span) fragment = values.template cast<Vec>();
      }
      if (token < end) fragment.store(job_.target.data, to, lane_);
      start_copy();
      coefficients += coefficients_step, to += step * job_.target.stride.along[0];
    }
  }

  // Replaces the cotangent with the input's. Under a norm, all of the job's threads must call it.
  __device__ __forceinline__ void pull_back(Values& cotangent, const char* coefficients, const Tile& tile,
                                            uint32_t token, bool exists) {
    const bool rotates = exists && lane_.in_span, norm_is_last = kFeatures & kNormLast && job_.norm.after_rope;
    if (rotates && !norm_is_last) rotate(launch_, coefficients, lane_, cotangent);
    if (!job_.norm.width) return;
    Values x(pipeline_.read(1));
    // The job's rotation is the transpose of the forward one.
    if (rotates && norm_is_last) rotate<true>(launch_, coefficients, lane_, x);
    const Normaliser<float> normaliser(compute_moments(x, cotangent, tile, token, exists), job_.norm.eps);
    if (!exists) return;
    if (kFeatures & kLayerNorm && job_.backward.bias_sums.data)
      bias_gradient_.each([](float& sum, float g) { sum += g; }, cotangent);
    const auto finish = [&](float& g, float d, float weight, float& sum) {
      const float normalised = normaliser.normalised<kMayCenter>(d);
      sum += g * normalised;
      g = normaliser.pull_back<kMayCenter>(normalised, g * weight);
    };
    cotangent.each(finish, x, weights_, weight_gradient_);
    if (rotates && norm_is_last) rotate(launch_, coefficients, lane_, cotangent);
  }

  // Also subtracts the pivot from `x`.
  __device__ __forceinline__ Moments<float> compute_moments(Values& x, const Values& cotangent, const Tile& tile,
                                                            uint32_t token, bool exists) {
    const TiledNorm& norm = job_.norm;
    const auto own = [&](const auto& term) {
      const float sum = x.sum(lane_, term, cotangent, weights_);
      return exists ? sum : 0;
    };
    const auto values = [](float d, float, float) { return d; };
    const auto squares = [](float d, float, float) { return d * d; };
    const auto cotangents = [](float, float g, float weight) { return g * weight; };
    const auto products = [](float d, float g, float weight) { return g * weight * d; };

    Moments<float> moments;
    if (kFeatures & kGivenMoments && norm.moments.data) {
      if (exists) moments = given_moments(norm, tile, token);
      x.each([&](float& value) { value -= moments.pivot; });
      return moments;
    }
    if (kFeatures & kLayerNorm && norm.centered) {
      float pivot[] = {own(values)};
      reduce(pivot);
      x.each([mean = pivot[0] * norm.inverse_count](float& value) { value -= mean; });
      float sums[] = {own(values), own(squares), own(cotangents), own(products)};
      reduce(sums);
      return Moments<float>{0, sums[0], sums[1], sums[2], sums[3]}.averaged(norm.inverse_count, true);
    }
    float sums[] = {own(squares), own(products)};
    reduce(sums);
    return Moments<float>{0, 0, sums[0], 0, sums[1]}.averaged(norm.inverse_count, false);
  }

  template <int kCount>
  __device__ __forceinline__ void reduce(float (&sums)[kCount]) {
    kCrossesWarps ? reducer_.reduce(sums, job_.norm.threads) : reduce_in_warp(sums, job_.lanes.value);
  }

  // Where heads have their own weights, a block keeps to one head tile.
  __device__ __forceinline__ void read_weights(const Tile& tile) {
    const TiledView& view = job_.norm.weight;
    const ThreadHead head(job_, tile, lane_, 0, 1);
    if (view.data && lane_.has_a) {
      with_float_vector<Vec::kSize>(view.dtype, [&](auto vector) {
        Fragment<decltype(vector)> entries;
        entries.load(
            view.data + (tile.offset(view.stride, 0) + (head.number < job_.heads ? view.head_offset(head) : 0)), 0,
            lane_);
        weights_ = Values(entries);
      });
    }
    weights_.each([&](float& weight) { weight += job_.norm.weight_offset; });
  }

  __device__ __forceinline__ uint32_t thread_in_job() const { return threadIdx.x - job_.first_thread; }

  // Adds up the threads' accumulators, through shared memory, into this block's slot. The whole block must call it.
  __device__ __forceinline__ void write_sums(const TiledView& view, const Values& sums) const {
    const bool writes = view.data && thread_in_job() < job_.threads;
    const uint32_t width = job_.width, rows = job_.lanes.divide(job_.threads);
    float* gathered = reinterpret_cast<float*>(shared_memory) + job_.first_thread * 2 * Vec::kSize;
    float2* own_row = reinterpret_cast<float2*>(gathered + job_.lanes.divide(thread_in_job()) * width);
    __syncthreads();
#pragma unroll
    for (int w = 0; writes && w < Vec::kWords; ++w) {
      if (lane_.has_a) own_row[lane_.a * Vec::kWords + w] = sums.a[w];
      if (lane_.has_b) own_row[lane_.b * Vec::kWords + w] = sums.b[w];
    }
    __syncthreads();
    if (!writes) return;

    const Tile tile = tile_at(launch_, tiles_.first);
    const bool by_head = job_.backward.sums_by_head;
    const uint32_t heads = by_head ? job_.parallel_heads.value : 1,
                   blocks_per_slot = by_head ? launch_.head_tiles.value : 1;
    const uint32_t slot = tiles_.block / blocks_per_slot, busy_slots = launch_.blocks_per_gradient / blocks_per_slot;
    const uint32_t first_head = by_head ? tile.head_tile * heads : 0;
    // There may be more slots than blocks. A block writes its sums to its first slot, and zeros to any others.
#pragma unroll 1
    for (uint32_t number = slot; number < job_.backward.slot_count; number += busy_slots) {
      char* place = view.data + tile.offset(view.stride, 0) + slot_offset(number);
#pragma unroll 1
      for (uint32_t i = 2 * thread_in_job(); i < heads * width; i += 2 * job_.threads) {
        const uint32_t head_index = i / width, channel = i % width, head = first_head + head_index;
        if (head >= job_.heads) break;
        float2 total{};
        for (uint32_t row = head_index; number == slot && row < rows; row += heads) {
          const float2 term = *reinterpret_cast<const float2*>(gathered + row * width + channel);
          total.x += term.x, total.y += term.y;
        }
        reinterpret_cast<float2*>(place + view.head_offset({head, job_.heads_in_group.divide(head)}))[channel / 2] =
            total;
      }
    }
  }

  // As `Slots::offset`.
  __device__ __forceinline__ uint32_t slot_offset(uint32_t slot) const {
    uint32_t offset = 0;
#pragma unroll
    for (int d = 0; d < kTokenDims; ++d) {
      offset += slot % job_.backward.slot_extent[d] * job_.backward.slot_stride[d];
      slot /= job_.backward.slot_extent[d];
    }
    return offset;
  }

  // The next copy to start, and how many of its tile's tokens are left: in all, and from this thread's on.
  struct NextCopy {
    uint32_t tile, source, input;
    int32_t tokens_left, own_left;
  };

  const Launch& launch_;
  const TiledJob& job_;
  const Lane lane_;
  const TileRange tiles_;
  CopyPipeline<Vec, kStages> pipeline_;
  Reducer reducer_;
  NextCopy next_;
  Values weights_, weight_gradient_, bias_gradient_;
};

}  // namespace

template <class Vec, Features kFeatures>
__global__ void __maxnreg__(backward_registers(kFeatures)) tiled_backward(const __grid_constant__ Launch launch) {
  const bool separate = supports_separate_backward(kFeatures) && launch.separate_jobs;
  uint32_t job = 0;
#pragma unroll 1
  do {
    BackwardPass<Vec, kFeatures>(launch, launch.jobs[separate ? job : warp_uniform(job_of_thread(launch))]).run();
  } while (separate && ++job < launch.separate_jobs);
}

TiledKernel backward_kernel(const LaunchConfig& config) {
  return find_build<kBackwardBuilds>(config, [](auto vector, auto features) {
    return preloaded<tiled_backward<decltype(vector), decltype(features)::value>>();
  });
}

}  // namespace jax_rope::cuda
