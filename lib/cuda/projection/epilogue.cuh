// The matmul's epilogue: bias, norm and rotation. Any kernel that holds whole heads in a `Fragment` can run it, with a
// `Destination` of its own:
//
//   start_saving(values), finish_saving()   keep the product for the backward pass, with the norm in between
//   scratch()                               returns a `Fragment::Scratch` in shared memory that the warp may overwrite
//   finish(values)                          takes the results; what it returns is returned from here
//
// Every instruction here takes about a cycle from the tensor cores, even while another warpgroup feeds them.
#pragma once

#include "cuda/projection/rotation.cuh"
#include "cuda/projection/steps.cuh"
#include "cuda/projection/tables.cuh"

namespace jax_rope::projection {

// The fragment holds the tokens from `token` on, which are at `positions`. Only with `kGeneral` does it take tables, a
// layer norm and a norm after the rotation.
template <bool kGeneral, DType kDType, class Values, class Destination>
__device__ __forceinline__ auto run_epilogue(const HeadSteps<kDType, Values>& heads, const Problem& problem,
                                             const PairTable<Values::kHeadDim>& table, int32_t token,
                                             const Positions<Values>& positions, Destination destination) {
  constexpr int kHalf = Values::kHeadDim / 2;
  const Projection& projection = heads.projection;
  const Rotation& rotation = problem.rotation;
  const bool norm_last = kGeneral && projection.norm.after_rope, has_tables = kGeneral && rotation.tables.cos;
  // Where the two halves of a head are partners, the rope's scale costs nothing as part of the norm's factor.
  const bool halves = projection.rotates && rotation.pair_distance == kHalf;
  const float early_scale = halves ? rotation.scale : 1;

  if (projection.bias.data) heads.add_bias();
  if (projection.saved.data) destination.start_saving(heads.fragment.values);
  if (!kGeneral) heads.rms_norm_and_scale(projection.multiplier * early_scale);
  if (kGeneral && !norm_last) heads.norm_and_scale(projection.multiplier * early_scale);
  if (norm_last && early_scale != 1) heads.scale(early_scale);
  destination.finish_saving();

  const Rotator<Values> unscaled{heads.fragment, rotation, table, 1};
  const Rotator<Values> scaled{heads.fragment, rotation, table, halves ? 1 : rotation.scale};
  const bool unusual = positions.any_unusual();
  if (halves && !rotation.axes && !unusual && !has_tables) {
    unscaled.template halves<kHalf>(FastAngles<Values, false>{table, positions});
    // Finishing here spares the register moves that the compiler adds where the branches meet.
    if (!norm_last) return destination.finish(heads.fragment.values);
  } else if (projection.rotates && has_tables) {
    const bool interleaved = rotation.pair_distance == 1 && rotation.dim == 2 * kHalf;
    if ((halves || interleaved) && !unusual && !norm_last) {
      return with_table_angles<kDType>(rotation.tables, positions, [&](const auto& angles) {
        if (halves) return unscaled.template halves<kHalf>(angles), destination.finish(heads.fragment.values);
        return scaled.template interleaved<true>(angles), destination.finish(heads.fragment.values);
      });
    }
    with_table_angles<kDType>(rotation.tables, positions,
                              [&](const auto& angles) { scaled.any_span(angles, destination); });
    if (unusual) scaled.spoil([&](int row) { return positions.of_row[row] == positions.kUnusual; });
  } else if (projection.rotates && unusual) {
    const Float64Angles<Values> angles(rotation, token_readers<Values>(problem, token));
    kGeneral&& halves ? unscaled.template halves<kHalf>(angles) : scaled.any_span(angles, destination);
  } else if (halves) {
    unscaled.template halves<kHalf>(FastAngles<Values, true>{table, positions});
  } else if (projection.rotates) {
    scaled.dispatch(positions, destination);
  }
  if (norm_last) heads.norm_and_scale(projection.multiplier);
  return destination.finish(heads.fragment.values);
}

}  // namespace jax_rope::projection
