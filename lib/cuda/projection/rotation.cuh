// Rotates a fragment. The method depends on which thread holds a channel's partner. `Angles` comes from `angles.cuh`.
#pragma once

#include "cuda/projection/angles.cuh"

namespace jax_rope::projection {

template <int kColumns, int kHeadDim>
struct Rotator {
  using Values = Fragment<kColumns, kHeadDim>;
  static constexpr int kHeads = Values::kHeads, kHeadOctets = Values::kHeadOctets;

  Values fragment;
  const Rotation& rotation;
  float scale;

  // Picks the fastest method. Models that rotate part of each head nearly all take its first half or quarter.
  template <class Destination>
  __device__ __forceinline__ void dispatch(const PairTable<kHeadDim>& table, const Positions& positions,
                                           const Destination& destination) const {
    const FastAngles<kHeadDim, true> angles{table, positions};
    const int32_t distance = rotation.pair_distance;
    const bool front_halves = rotation.start == 0 && rotation.dim == 2 * distance;
    if (distance == 1 && !rotation.axes) {
      interleaved(FastAngles<kHeadDim, false>{table, positions});
    } else if (front_halves && distance == kHeadDim / 4) {
      halves<kHeadDim / 4>(angles);
    } else if (front_halves && distance == kHeadDim / 8) {
      halves<kHeadDim / 8>(angles);
    } else {
      any_span(angles, destination);
    }
  }

  template <class Angles, class Destination>
  __device__ __forceinline__ void any_span(const Angles& angles, const Destination& destination) const {
    rotation.pair_distance == 1 ? interleaved(angles) : through_shared_memory(angles, destination.scratch());
  }

  // Half pairing over the first 2 * kDistance channels: a thread holds both partners.
  template <int kDistance, class Angles>
  __device__ __forceinline__ void halves(const Angles& angles) const {
    unrolled<kDistance / kOctet>([&](int octet) {
      unrolled<4>([&](int i) {
        const int side = i / 2, row = i % 2;
        const PairCoefficients<float> rotate = angles.at(kOctet * octet + 2 * lane_in_quad() + side, row, scale);
        unrolled<kHeads>([&](int head) {
          apply(rotate, fragment(head, octet, row, side), fragment(head, octet + kDistance / kOctet, row, side));
        });
      });
    });
  }

 private:
  // Interleaved pairing: a thread's two adjacent channels are partners.
  template <class Angles>
  __device__ __forceinline__ void interleaved(const Angles& angles) const {
    near_span([&](int octet) {
      const uint32_t pair = kQuad * octet + lane_in_quad() - rotation.start / 2;
      unrolled<2>([&](int row) {
        const PairCoefficients<float> rotate = angles.at(pair % (kHeadDim / 2), row, scale);
        unrolled<kHeads>([&](int head) {
          apply(rotate, fragment(head, octet, row, 0), fragment(head, octet, row, 1), pair < rotation.dim / 2);
        });
      });
    });
  }

  // Any other half pairing. Registers cannot be indexed at run time, so partners are swapped through shared memory.
  template <class Angles>
  __device__ __forceinline__ void through_shared_memory(const Angles& angles,
                                                        PartnerScratch<kColumns>& exchange) const {
    unrolled<4>([&](int i) {
      const int row = i / 2, side = i % 2;
      near_span([&](int octet) {
        unrolled<kHeads>(
            [&](int head) { exchange[head * kHeadOctets + octet][lane_id()] = fragment(head, octet, row, side); });
      });
      __syncwarp();
      near_span([&](int octet) {
        const ChannelPair found = angles.table.of_channel[kQuad * octet + lane_in_quad()];
        const int holder = lane_id() - lane_in_quad() + found.partner % kOctet / 2;
        const PairCoefficients<float> rotate = angles.at(found.pair + side, row, scale);
        const Coefficients<float> own = found.is_second ? rotate.b : rotate.a;
        unrolled<kHeads>([&](int head) {
          float& value = fragment(head, octet, row, side);
          const float partner = exchange[head * kHeadOctets + found.partner / kOctet][holder];
          value = select(found.in_span, own(value, partner), value);
        });
      });
      __syncwarp();
    });
  }

  __device__ __forceinline__ static void apply(const PairCoefficients<float>& rotate, float& a, float& b,
                                               bool in_span = true) {
    const float first = rotate.a(a, b), second = rotate.b(b, a);
    a = select(in_span, first, a);
    b = select(in_span, second, b);
  }

  // Calls `body` for the octets of a head, skipping groups that miss the span. Smaller groups would expose latencies.
  template <class Body>
  __device__ __forceinline__ void near_span(const Body& body) const {
    constexpr int kGroup = 4, kChannels = kGroup * kOctet;
    unrolled<kHeadDim / kChannels>([&](int group) {
      if (kChannels * (group + 1) <= rotation.start || kChannels * group >= rotation.start + rotation.dim) return;
      unrolled<kGroup>([&](int i) { body(kGroup * group + i); });
    });
  }
};

}  // namespace jax_rope::projection
