// The matmul's epilogue: bias, norm and rotation. Any kernel that holds whole heads in a `Fragment` can run it, with a
// `Destination` of its own:
//
//   start_saving(values), finish_saving()   keep the product for the backward pass, with the norm in between
//   scratch()                               returns an `PartnerScratch` in shared memory that the warp may overwrite
//   finish(values)                          takes the results; what it returns is returned from here
//
// Every instruction here takes about a cycle from the tensor cores, even while another warpgroup feeds them.
#pragma once

#include "cuda/projection/rotation.cuh"
#include "cuda/projection/steps.cuh"

namespace jax_rope::projection {

// The fragment holds the tokens from `token` on, which are at `positions`.
template <DType kDType, int kColumns, int kHeadDim, class Destination>
__device__ __forceinline__ auto run_epilogue(const HeadSteps<kDType, kColumns, kHeadDim>& heads, const Problem& problem,
                                             const PairTable<kHeadDim>& table, int32_t token,
                                             const Positions& positions, Destination destination) {
  const Projection& projection = heads.projection;
  const Rotation& rotation = problem.rotation;
  // Where the whole head is rotated, the rope's scale costs nothing as part of the norm's factor.
  const bool whole_head = projection.rotates && 2 * rotation.pair_distance == kHeadDim;

  if (projection.bias.data) heads.add_bias();
  if (projection.saved.data) destination.start_saving(heads.fragment.values);
  heads.normalise_and_scale(projection.multiplier * (whole_head ? rotation.scale : 1));
  destination.finish_saving();

  using Rotate = Rotator<kColumns, kHeadDim>;
  const bool fast = !positions.any_needs_check();
  if (whole_head && !rotation.axes && fast) {
    Rotate{heads.fragment, rotation, 1}.template halves<kHeadDim / 2>(FastAngles<kHeadDim, false>{table, positions});
    // Finishing here spares the register moves that the compiler adds where the branches meet.
    return destination.finish(heads.fragment.values);
  }
  if (projection.rotates && !fast) {
    const CheckedAngles<kHeadDim> angles{table, problem, token};
    Rotate{heads.fragment, rotation, whole_head ? 1 : rotation.scale}.any_span(angles, destination);
  } else if (whole_head) {
    Rotate{heads.fragment, rotation, 1}.template halves<kHeadDim / 2>(FastAngles<kHeadDim, true>{table, positions});
  } else if (projection.rotates) {
    Rotate{heads.fragment, rotation, rotation.scale}.dispatch(table, positions, destination);
  }
  return destination.finish(heads.fragment.values);
}

}  // namespace jax_rope::projection
