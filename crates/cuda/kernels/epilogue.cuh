// Every link that a pass over rows can have.
#pragma once
#include "fold.cuh"
#include "formula.cuh"
#include "heads.cuh"
#include "layer_norm.cuh"
#include "pool.cuh"
#include "stages.cuh"
#include "sums.cuh"
#include "update.cuh"
