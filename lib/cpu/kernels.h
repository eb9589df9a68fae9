// The CPU kernels. Work comes in independent tasks, and no result depends on which thread runs which.
#pragma once

#include "cpu/tasks.h"
#include "plan/position_problems.h"

namespace jax_rope::cpu {

void rotate(const Job& job, int64_t first_task, int64_t end_task);

void add_up(const Total& total);

// Names the widest vector instructions that `rotate` uses on this machine.
const char* instruction_set();

// Lets tests and benchmarks reach the narrower ones. Returns false, and changes nothing, if this machine lacks it.
bool use_instruction_set(const char* name);

// A task is one token of one batch item.
void packed_positions(const PackedProblem& problem, int64_t first_task, int64_t end_task);
void grid_positions(const GridProblem& problem, int64_t first_task, int64_t end_task);

}  // namespace jax_rope::cpu
