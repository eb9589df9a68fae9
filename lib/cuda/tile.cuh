// A thread's place in a launch: its tile, its stream, its lane and its heads.
#pragma once

#include "cuda/launch.h"
#include "cuda/vector.cuh"

namespace jax_rope::cuda {

extern __shared__ float4 shared_memory[];

struct Tile {
  Index first;
  uint32_t tokens, head_tile;

  // Along dimension 0, `place` counts tiles.
  __device__ __forceinline__ Tile(const Launch& launch, Index place, uint32_t head_tile)
      : first(place), head_tile(head_tile) {
    first.along[0] *= launch.tile_tokens;
    tokens = min(launch.tile_tokens, launch.extent - first.along[0]);
  }

  __device__ __forceinline__ uint32_t offset(const Index& stride, uint32_t token) const {
    return Index{{first.along[0] + token, first.along[1], first.along[2]}}.dot(stride);
  }
};

__device__ __forceinline__ const Stream& stream_of_thread(const Launch& launch) {
  return launch
      .streams[(threadIdx.x >= launch.streams[1].first_thread) + (threadIdx.x >= launch.streams[2].first_thread)];
}

struct Lane {
  uint32_t token, head_row;  // Within the tile.
  uint32_t a, b;             // Its two vectors, within a head.
  uint32_t in_order;         // Where its vectors would start, if lanes took them two by two in memory order.
  uint32_t mix_a;            // Where the first's mixes are, within a token's.
  bool in_span, has_a, has_b;

  Lane() = default;

  __device__ __forceinline__ Lane(const Launch& launch, const Stream& stream) {
    token = threadIdx.x - stream.first_thread;
    const uint32_t lane = stream.lanes.take(token), other = lane - stream.span_lanes;
    head_row = stream.head_rows.take(token);
    const uint32_t span_start = stream.span_start, other_start = stream.other_start;
    const uint32_t other_lanes = stream.other_lanes, other_vectors = stream.other_vectors;
    const uint32_t in_span_a = lane + launch.distance.divide(lane) * launch.distance.value;
    in_span = lane < stream.span_lanes;
    in_order = 2 * lane + (other_vectors ? 0 : span_start);
    has_a = in_span | (other < other_lanes);
    has_b = in_span | (other + other_lanes < other_vectors);
    a = in_span ? span_start + in_span_a : other_start + other;
    b = a + (in_span ? launch.distance.value : has_b ? other_lanes : 0);  // A lone vector is simply read twice.
    mix_a = stream.first_mix + (in_span ? in_span_a : lane + stream.span_lanes);
  }
};

struct Head {
  uint32_t number, group;
  bool exists;

  Head() = default;

  // A thread's head `i` of `count`.
  __device__ __forceinline__ Head(const Stream& stream, const Tile& tile, const Lane& lane, int i, int count)
      : number((tile.head_tile * count + i) * stream.head_rows.value + lane.head_row),
        group(stream.heads_in_group.divide(number)),
        exists((number < stream.heads) & lane.has_a & (lane.token < tile.tokens)) {}

  __device__ __forceinline__ uint32_t offset(const Rows& rows) const { return rows.head_offset(number, group); }
};

// What a thread holds of one head.
template <class Vec>
struct Share {
  Vec a = {}, b = {};

  __device__ __forceinline__ void load(const char* data, uint32_t row, const Lane& lane) {
    a.load(data, row + lane.a);
    b.load(data, row + lane.b);
  }

  __device__ __forceinline__ void store(char* data, uint32_t row, const Lane& lane) const {
    a.store(data, row + lane.a);
    if (lane.has_b) b.store(data, row + lane.b);
  }

  __device__ __forceinline__ float sum_of_squares(const Lane& lane) const {
    const float second = b.sum_of_squares();
    return a.sum_of_squares() + (lane.has_b ? second : 0);
  }
};

}  // namespace jax_rope::cuda
