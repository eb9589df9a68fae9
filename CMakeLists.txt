cmake_minimum_required(VERSION 3.26...4.1)
project(jax_rope LANGUAGES CXX)

option(JAX_ROPE_SANITIZE "Build the CPU module with ASan and UBSan" OFF)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module ${SKBUILD_SABI_COMPONENT})
find_package(nanobind CONFIG REQUIRED)

# Asks the build's interpreter, since a search of the file system would find the user's packages first.
function(find_in_python_package variable package file)
  execute_process(
    COMMAND "${Python_EXECUTABLE}" -c "
import importlib.util, pathlib
spec = importlib.util.find_spec('${package}')
paths = [pathlib.Path(folder, '${file}') for folder in (spec.submodule_search_locations if spec else [])]
print(next((path.as_posix() for path in paths if path.exists()), ''), end='')"
    OUTPUT_VARIABLE found COMMAND_ERROR_IS_FATAL ANY)
  set(${variable} "${found}" PARENT_SCOPE)
endfunction()

if(NOT XLA_INCLUDE_DIR)
  find_in_python_package(XLA_INCLUDE_DIR jaxlib include)
endif()
if(NOT XLA_INCLUDE_DIR)
  message(FATAL_ERROR "The build needs XLA's FFI headers. Install jaxlib, or let pip isolate the build.")
endif()

# Reading and planning a call needs no GPU, so both modules hold all of it.
file(GLOB_RECURSE host_sources CONFIGURE_DEPENDS lib/ffi/*.cc lib/plan/*.cc)
add_library(calls STATIC ${host_sources})
target_include_directories(calls PUBLIC lib)
target_include_directories(calls SYSTEM PUBLIC "${XLA_INCLUDE_DIR}")
target_compile_options(calls PUBLIC $<$<COMPILE_LANGUAGE:CXX>:-Wall -Wextra -Wno-psabi>)
if(JAX_ROPE_SANITIZE)
  target_compile_options(calls PUBLIC -g -O1 -fsanitize=address,undefined -fno-sanitize-recover=all)
  target_link_options(calls PUBLIC -fsanitize=address,undefined)
endif()

function(add_extension name)
  nanobind_add_module(${name} STABLE_ABI NOMINSIZE NB_SUPPRESS_WARNINGS ${ARGN})
  target_link_libraries(${name} PRIVATE calls)
  install(TARGETS ${name} LIBRARY DESTINATION jax_rope)
endfunction()

add_extension(_cpu lib/cpu/module.cc lib/cpu/handlers.cc lib/cpu/gpu_plans.cc lib/cpu/positions.cc lib/cpu/dispatch.cc
              lib/cpu/sum_slots.cc)

function(add_cpu_passes instruction_set)
  add_library(${instruction_set} OBJECT lib/cpu/passes.cc)
  target_compile_definitions(${instruction_set} PRIVATE JAX_ROPE_ISA=${instruction_set})
  # Neither flag changes a result. They let loops that compare floats or take square roots vectorise.
  target_compile_options(${instruction_set} PRIVATE -fno-math-errno -fno-trapping-math ${ARGN})
  target_link_libraries(${instruction_set} PRIVATE calls)
  target_link_libraries(_cpu PRIVATE ${instruction_set})
endfunction()

add_cpu_passes(baseline)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_cpu_passes(avx2 -mavx2 -mfma -mf16c)
  add_cpu_passes(avx512 -mavx2 -mfma -mf16c -mavx512f -mavx512bw -mavx512dq -mavx512vl)
endif()

string(TOLOWER "$ENV{JAX_ROPE_CPU_ONLY}" cpu_only)
if(cpu_only MATCHES "^(1|true|on|yes|y|t)$" OR JAX_ROPE_SANITIZE OR NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  message(STATUS "Building without the CUDA module")
  return()
endif()

if(NOT DEFINED CMAKE_CUDA_FLAGS)
  set(CMAKE_CUDA_FLAGS "$ENV{CUDAFLAGS}")
endif()
# With its GNU extensions, glibc declares `cospi` from 2.41 and `rsqrt` by 2.43, and both clash with CUDA's own.
# Without them libstdc++'s <mutex> does not compile, so host code that needs it goes in a .cc file.
string(APPEND CMAKE_CUDA_FLAGS " -U_GNU_SOURCE -D_DEFAULT_SOURCE")

# FindCUDAToolkit fails on NVIDIA's wheels, so the compiler and its libraries are named directly.
set(nvcc "$ENV{CUDACXX}")
if(NOT nvcc)
  set(nvcc nvcc)
  find_in_python_package(toolkit nvidia cu13/bin/nvcc)
  if(toolkit)
    set(CMAKE_CUDA_COMPILER "${toolkit}")
    cmake_path(GET toolkit PARENT_PATH toolkit)
    string(APPEND CMAKE_CUDA_FLAGS " -L\"${toolkit}/../lib\"")
    link_directories("${toolkit}/../lib")
  endif()
endif()
find_program(CMAKE_CUDA_COMPILER "${nvcc}" PATHS ENV CUDA_PATH PATH_SUFFIXES bin)
if(NOT CMAKE_CUDA_COMPILER)
  message(FATAL_ERROR "No nvcc was found as '${nvcc}'. Point CUDACXX at one, or set JAX_ROPE_CPU_ONLY=1.")
endif()

# CMake's own check would bury nvcc's reason among many attempts, and name no mend.
function(check_that_nvcc_compiles)
  separate_arguments(flags UNIX_COMMAND "${CMAKE_CUDA_FLAGS}")
  if(NOT "$ENV{CUDAHOSTCXX}" STREQUAL "")
    list(APPEND flags -ccbin "$ENV{CUDAHOSTCXX}")
  elseif(CMAKE_CUDA_HOST_COMPILER)
    list(APPEND flags -ccbin "${CMAKE_CUDA_HOST_COMPILER}")
  endif()
  execute_process(
    COMMAND "${CMAKE_CUDA_COMPILER}" ${flags} -std=c++17 -Wno-deprecated-gpu-targets -Ilib -c lib/cuda/probe.cu
            -o "${PROJECT_BINARY_DIR}/probe.o"
    WORKING_DIRECTORY "${PROJECT_SOURCE_DIR}" RESULT_VARIABLE status OUTPUT_VARIABLE output ERROR_VARIABLE output)
  if(NOT status EQUAL 0)
    message(NOTICE "${output}")
    message(FATAL_ERROR "${CMAKE_CUDA_COMPILER} cannot compile an empty kernel (status ${status}), for the reason above. "
                        "If it refuses the host's compiler, point CUDAHOSTCXX at an older one: CUDA 12.9 takes up to "
                        "GCC 14, and 13.0 up to GCC 15. Or point CUDACXX at another nvcc, or set JAX_ROPE_CPU_ONLY=1.")
  endif()
  set(JAX_ROPE_NVCC_COMPILES ON CACHE INTERNAL "")
endfunction()

if(NOT JAX_ROPE_NVCC_COMPILES)
  check_that_nvcc_compiles()
endif()

# Machine code for each family from Ampere on that this nvcc knows. PTX of the newest serves later families, and that of
# the oldest serves Jetsons, which run no other GPU's machine code.
if(NOT CMAKE_CUDA_ARCHITECTURES AND "$ENV{CUDAARCHS}" STREQUAL "")
  execute_process(COMMAND "${CMAKE_CUDA_COMPILER}" --list-gpu-code OUTPUT_VARIABLE known COMMAND_ERROR_IS_FATAL ANY)
  string(REGEX MATCHALL "([89]|[1-9][0-9])0" CMAKE_CUDA_ARCHITECTURES "${known}")
  list(REMOVE_DUPLICATES CMAKE_CUDA_ARCHITECTURES)
  list(SORT CMAKE_CUDA_ARCHITECTURES COMPARE NATURAL)
  list(POP_FRONT CMAKE_CUDA_ARCHITECTURES oldest)
  list(POP_BACK CMAKE_CUDA_ARCHITECTURES newest)
  list(TRANSFORM CMAKE_CUDA_ARCHITECTURES APPEND -real)
  list(APPEND CMAKE_CUDA_ARCHITECTURES ${oldest} ${newest})
endif()
set(CMAKE_CUDA_STANDARD 17)
set(CMAKE_CUDA_RUNTIME_LIBRARY Static)
set(CMAKE_CUDA_VISIBILITY_PRESET hidden)
enable_language(CUDA)
message(STATUS "CUDA architectures: ${CMAKE_CUDA_ARCHITECTURES}")

add_extension(_cuda lib/cuda/module.cc lib/cuda/handlers.cc lib/cuda/rotate.cc lib/cuda/forward.cu
              lib/cuda/backward.cu lib/cuda/sum_slots.cu lib/cuda/general.cu lib/cuda/positions.cu lib/cuda/probe.cu
              lib/cuda/device.cc)
target_include_directories(_cuda SYSTEM PRIVATE ${CMAKE_CUDA_TOOLKIT_INCLUDE_DIRECTORIES})
target_compile_options(_cuda PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:-Xfatbin=-compress-all>)
# This copy of the CUDA runtime must not stand in for JAX's own.
target_link_options(_cuda PRIVATE LINKER:--exclude-libs,ALL)

# The fused projection uses instructions of sm_90a, which no other architecture has, so it is compiled apart.
if(CMAKE_CUDA_ARCHITECTURES MATCHES "(^|;)(90|all|native)" AND CMAKE_CUDA_COMPILER_VERSION VERSION_GREATER_EQUAL 12)
  foreach(dtype BF16 F16)
    add_library(hopper_${dtype} OBJECT lib/cuda/projection/persistent.cu lib/cuda/projection/split_k.cu)
    set_target_properties(hopper_${dtype} PROPERTIES CUDA_ARCHITECTURES 90a-real)
    target_include_directories(hopper_${dtype} PRIVATE lib)
    target_compile_definitions(hopper_${dtype} PRIVATE JAX_ROPE_DTYPE=DType::k${dtype})
    target_compile_options(hopper_${dtype} PRIVATE -Xfatbin=-compress-all)
    target_sources(_cuda PRIVATE $<TARGET_OBJECTS:hopper_${dtype}>)
  endforeach()
  target_sources(_cuda PRIVATE lib/cuda/projection/project.cc)
  target_compile_definitions(_cuda PRIVATE JAX_ROPE_HOPPER)
endif()
