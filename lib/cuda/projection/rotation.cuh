// The rotation of a fragment, by where a channel's partner is. `Angles` is a source from `angles.cuh`.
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

  // Half pairing over the first 2 * kDistance channels: a thread holds both partners.
  template <int kDistance, class Angles>
  __device__ __forceinline__ void halves(const Angles& angles) const {
    unrolled<kDistance / kOctet>([&](int octet) {
      unrolled<4>([&](int i) {
        const int side = i / 2, row = i % 2;
        const PairCoefficients<float> turn = angles.at(kOctet * octet + 2 * lane_in_quad() + side, row, scale);
        unrolled<kHeads>([&](int head) {
          apply(turn, fragment(head, octet, row, side), fragment(head, octet + kDistance / kOctet, row, side));
        });
      });
    });
  }

  // Interleaved pairing: a thread's two neighbours are partners.
  template <class Angles>
  __device__ __forceinline__ void neighbours(const Angles& angles) const {
    near_span([&](int octet) {
      const uint32_t pair = kQuad * octet + lane_in_quad() - rotation.start / 2;
      unrolled<2>([&](int row) {
        const PairCoefficients<float> turn = angles.at(pair % (kHeadDim / 2), row, scale);
        unrolled<kHeads>([&](int head) {
          apply(turn, fragment(head, octet, row, 0), fragment(head, octet, row, 1), pair < rotation.dim / 2);
        });
      });
    });
  }

  // Any other half pairing. Registers cannot be chosen at run time, so partners meet in shared memory.
  template <class Angles>
  __device__ __forceinline__ void by_exchange(const Angles& angles, Exchange<kColumns>& exchange) const {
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
        const PairCoefficients<float> turn = angles.at(found.pair + side, row, scale);
        const Coefficients<float> own = found.is_second ? turn.b : turn.a;
        unrolled<kHeads>([&](int head) {
          float& value = fragment(head, octet, row, side);
          const float partner = exchange[head * kHeadOctets + found.partner / kOctet][holder];
          value = select(found.in_span, own(value, partner), value);
        });
      });
      __syncwarp();
    });
  }

 private:
  __device__ __forceinline__ static void apply(const PairCoefficients<float>& turn, float& a, float& b,
                                               bool in_span = true) {
    const float first = turn.a(a, b), second = turn.b(b, a);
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
