cmake_minimum_required(VERSION 3.18)
project(torchnorm_ops LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

# The CPU dropout mask. Python loads it through ctypes; it links against nothing of PyTorch's.
add_library(dropout_mask MODULE torchnorm_ops/csrc/dropout_mask.cpp)
set_target_properties(dropout_mask PROPERTIES PREFIX lib CXX_VISIBILITY_PRESET hidden)
target_compile_options(dropout_mask PRIVATE $<$<CXX_COMPILER_ID:GNU,Clang,AppleClang>:-O3 -fopenmp-simd>)
install(TARGETS dropout_mask LIBRARY DESTINATION .)
