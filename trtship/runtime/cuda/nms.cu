// From a detector's raw outputs to boxes in the original image. postprocess/detection.py and postprocess/nms.py are the
// NumPy counterparts. They do the same float32 operations in the same order, except in `dfl_expectation`.
//
// Thread layout: blockIdx.y is the image. `find_candidates` has one thread for each row of the head.
// `decode_and_suppress` has one block of TILE threads for each image, and one thread for each candidate of a tile.
//
// Invariants: a candidate is one 64-bit key, with its score's bits above its inverted index. Keys are unique and order
// as (score, then position), so the result does not depend on the order of the atomics. No candidate is dropped before
// the best are selected: if the key buffer overflows, the count shows it, and the host runs the batch again.

typedef unsigned long long Key;

constexpr int TILE = 1024, WARPS = TILE / 32;
constexpr unsigned ALL_LANES = 0xffffffffu;
constexpr float MAX_LOG_SIZE = 20;  // keeps the area of a YOLOX box finite

struct Box {
  float x1, y1, x2, y2, score;
  int class_id;
};
struct alignas(16) Corners {
  float x1, y1, x2, y2;
};

// These structs are mirrored in nms.py.
enum BoxFormat { LOGITS, CXCYWH, XYXY, XYWH, YXYX, YOLOX };
struct View {  // strides are in elements
  const void* data;
  long long image_stride;
  int cell_stride, value_stride;
};
struct Level {
  View boxes, classes;  // `boxes` includes any objectness
  int row_count, rows_per_cell, is_half;
};
struct Head {
  const Level* levels;
  const float* priors;  // five for each row, or null if the boxes are not relative to a grid
  int row_count, value_count, class_count, objectness;
  int reg_max;      // 0 unless this is a DFL head
  int box_format;   // a BoxFormat
  int label_count;  // 0 unless a row ends in one score and a class index; `class_count` is then 1
  float x_scale, y_scale;  // the input's width and height if the boxes are normalized, and otherwise 1
};
struct Settings {
  Box* selected_boxes;  // the four arrays have `capacity` items for each image
  Corners* xyxy;        // `xyxy`, `scores` and `class_ids` are in pinned host memory
  float* scores;
  long long* class_ids;
  float logit_threshold, confidence, iou;
  int multi_label, max_detections, max_candidates, capacity;
};
struct Batch {  // followed by one Transform for each image
  Key* keys;
  int key_capacity, image_count;
};
struct Transform {
  int width, height, resized_width, resized_height, left, top;
};
struct Counters {  // zeroed before each batch
  int candidate_count, not_finite, selected_count;
};

#ifdef __CUDA_ARCH__  // NVRTC has cuda_fp16.h only where the CUDA toolkit is installed
__device__ float half_to_float(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}
#endif

struct Values {
  const void* data;
  size_t offset;
  int stride, is_half;
  __device__ float operator[](int index) const {
    size_t element = offset + (size_t)index * stride;
    return is_half ? half_to_float(((const unsigned short*)data)[element]) : ((const float*)data)[element];
  }
};
struct Row {
  Values box, classes;
};

__device__ Row locate_row(const Head& head, int row) {
  const Level* level = head.levels;
  for (; row >= level->row_count; ++level) row -= level->row_count;
  int cell = row / level->rows_per_cell, anchor = row % level->rows_per_cell;
  auto locate_values = [&](const View& view) -> Values {
    size_t offset = blockIdx.y * view.image_stride + (size_t)cell * view.cell_stride + anchor * head.value_count;
    return {view.data, offset, view.value_stride, level->is_half};
  };
  return {locate_values(level->boxes), locate_values(level->classes)};
}

// float32 exp differs in its last bit between libraries. Rounded from float64, NumPy and CUDA agree.
__device__ float sigmoid(float logit) { return (float)(1 / (1 + exp(-(double)logit))); }

extern "C" __global__ void find_candidates(Head head, const Settings* settings, const Batch* batch,
                                           Counters* all_counters) {
  int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= head.row_count || blockIdx.y >= batch->image_count) return;
  const float threshold = settings->logit_threshold;
  const Row row = locate_row(head, index);
  Counters& counters = all_counters[blockIdx.y];
  if (head.objectness && isfinite(row.box[4]) && row.box[4] <= threshold) return;

  int best_class = 0;
  float max_value = row.classes[0];
  bool finite = true;
  for (int class_id = 0; class_id < head.class_count; ++class_id) {
    float value = row.classes[class_id];
    finite &= isfinite(value);
    if (value > max_value) max_value = value, best_class = class_id;
  }
  if (finite && !head.objectness && max_value <= threshold) return;
  for (int value = 0; value < head.value_count - head.class_count; ++value) finite &= isfinite(row.box[value]);
  if (head.label_count) finite &= rintf(row.box[5]) >= 0 && rintf(row.box[5]) < head.label_count;
  if (!finite) {
    atomicOr(&counters.not_finite, 1);
    return;
  }

  auto apply_activation = [&](float value) { return head.box_format == LOGITS ? sigmoid(value) : value; };
  const float objectness = head.objectness ? apply_activation(row.box[4]) : 1, confidence = settings->confidence;
  const int end = settings->multi_label ? head.class_count : best_class + 1;
  for (int class_id = settings->multi_label ? 0 : best_class; class_id < end; ++class_id) {
    float value = row.classes[class_id];
    if (value <= threshold) continue;
    float score = apply_activation(value) * objectness;
    if (score <= confidence) continue;
    unsigned candidate = (unsigned)index * head.class_count + class_id;
    int position = atomicAdd(&counters.candidate_count, 1);
    if (position < batch->key_capacity)
      batch->keys[(size_t)blockIdx.y * batch->key_capacity + position] = (Key)__float_as_uint(score) << 32 | ~candidate;
  }
}

// The mean of a softmax over one edge's bins, in cells. It uses float32, since float64 is slow on consumer GPUs.
__device__ float dfl_expectation(const Values& box, int edge, int reg_max) {
  float max_value = box[edge * reg_max], total = 0, moment = 0;
  for (int bin = 1; bin < reg_max; ++bin) max_value = fmaxf(max_value, box[edge * reg_max + bin]);
  for (int bin = 0; bin < reg_max; ++bin) {
    float exponential = expf(box[edge * reg_max + bin] - max_value);
    total += exponential, moment += exponential * bin;
  }
  return moment / total;
}

__device__ Box decode_box(const Head& head, Key key) {
  unsigned candidate = ~(unsigned)key;
  int index = candidate / head.class_count;
  const Values box = locate_row(head, index).box;
  const float score = __uint_as_float((unsigned)(key >> 32));
  const int class_id = head.label_count ? (int)rintf(box[5]) : candidate % head.class_count;
  float x = box[0], y = box[1], width = box[2], height = box[3];
  if (!head.priors) {
    if (head.box_format == YXYX) x = box[1], y = box[0], width = box[3], height = box[2];
    x *= head.x_scale, y *= head.y_scale, width *= head.x_scale, height *= head.y_scale;
    if (head.box_format == XYWH) return {x, y, x + width, y + height, score, class_id};
    if (head.box_format != CXCYWH) return {x, y, width, height, score, class_id};  // two corners
  } else if (head.box_format == YOLOX) {
    const float* prior = head.priors + (size_t)index * 5;
    auto decode_size = [&](float log_size) { return (float)exp((double)fminf(log_size, MAX_LOG_SIZE)) * prior[2]; };
    x = (x + prior[0]) * prior[2], y = (y + prior[1]) * prior[2];
    width = decode_size(width), height = decode_size(height);
  } else {
    const float* prior = head.priors + (size_t)index * 5;
    if (head.reg_max) {
      auto decode_edge = [&](int edge) {
        return (prior[edge % 2] + 0.5f + (edge < 2 ? -1 : 1) * dfl_expectation(box, edge, head.reg_max)) * prior[2];
      };
      return {decode_edge(0), decode_edge(1), decode_edge(2), decode_edge(3), score, class_id};
    }
    x = (sigmoid(x) * 2 - 0.5f + prior[0]) * prior[2];
    y = (sigmoid(y) * 2 - 0.5f + prior[1]) * prior[2];
    width = sigmoid(width) * 2, height = sigmoid(height) * 2;
    width = width * width * prior[3], height = height * height * prior[4];
  }
  return {x - width * 0.5f, y - height * 0.5f, x + width * 0.5f, y + height * 0.5f, score, class_id};
}

// From the network's input to the original image, along one axis.
__device__ float to_original(float position, int offset, int length, int resized_length) {
  return fminf(fmaxf((position - offset) * (float)((double)length / resized_length), 0.0f), length);
}

__device__ bool iou_exceeds(const Box& a, const Box& b, float iou) {
  if (a.class_id != b.class_id) return false;
  float width = fmaxf(fminf(a.x2, b.x2) - fmaxf(a.x1, b.x1), 0.0f);
  float height = fmaxf(fminf(a.y2, b.y2) - fmaxf(a.y1, b.y1), 0.0f);
  float intersection = width * height;
  return intersection / ((a.x2 - a.x1) * (a.y2 - a.y1) + (b.x2 - b.x1) * (b.y2 - b.y1) - intersection) > iou;
}

// The sum of `value` over this thread and those before it.
__device__ int block_inclusive_scan(int value) {
  __shared__ int warp_totals[WARPS];
  int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  for (int distance = 1; distance < 32; distance *= 2) {
    int lower_sum = __shfl_sync(ALL_LANES, value, max(lane - distance, 0));
    if (lane >= distance) value += lower_sum;
  }
  if (lane == 31) warp_totals[warp] = value;
  __syncthreads();
  for (int lower_warp = 0; lower_warp < warp; ++lower_warp) value += warp_totals[lower_warp];
  return value;
}

// A lower bound that selects TILE / 2 to TILE of the keys below `high`. More than TILE must lie below `high`.
// Each pass splits [low, high) into TILE bins, accepts complete bins from the top, and narrows to the next one.
__device__ Key radix_select(const Key* keys, int count, Key high) {
  __shared__ int bins[TILE], split_bin, split_accepted_count;
  Key low = 0;
  int accepted_count = 0;
  while (accepted_count < TILE / 2) {
    int shift = max(64 - __clzll(high - low - 1) - 10, 0);
    bins[threadIdx.x] = 0;
    __syncthreads();
    for (int index = threadIdx.x; index < count; index += TILE) {
      Key key = keys[index];
      if (key >= low && key < high) atomicAdd(&bins[(key - low) >> shift], 1);
    }
    __syncthreads();
    int bin = TILE - 1 - threadIdx.x, bin_count = bins[bin];
    int cumulative = accepted_count + block_inclusive_scan(bin_count);
    if (cumulative > TILE && cumulative - bin_count <= TILE)
      split_bin = bin, split_accepted_count = cumulative - bin_count;
    __syncthreads();
    accepted_count = split_accepted_count;
    low += (Key)split_bin << shift;
    high = min(high, low + (1ull << shift));
  }
  return high;
}

// Bitonic sort, descending. The tile holds zeros past `count`.
__device__ void sort_tile(Key* tile, int count) {
  for (int span = 2; span < 2 * count; span *= 2) {
    for (int distance = span / 2; distance > 0; distance /= 2) {
      int index = threadIdx.x, other = index ^ distance;
      if (other > index) {
        Key a = tile[index], b = tile[other];
        if ((a < b) == ((index & span) == 0)) tile[index] = b, tile[other] = a;
      }
      __syncthreads();
    }
  }
}

// Takes the candidates in descending order, one tile at a time, so only those that NMS reaches are sorted and decoded.
// `results` is in pinned host memory.
extern "C" __global__ void __launch_bounds__(TILE)
    decode_and_suppress(Head head, const Settings* shared_settings, const Batch* batch, const Counters* all_counters,
                        Counters* results) {
  __shared__ Key tile[TILE];
  __shared__ Box boxes[TILE];
  __shared__ int tile_size, selected_count_after_warp[WARPS];
  if (blockIdx.y >= batch->image_count) return;
  const Settings settings = *shared_settings;
  const Counters counters = all_counters[blockIdx.y];
  const Key* keys = batch->keys + (size_t)blockIdx.y * batch->key_capacity;
  const size_t first_result = (size_t)blockIdx.y * settings.capacity;
  Box* selected_boxes = settings.selected_boxes + first_result;
  const int thread = threadIdx.x, lane = thread % 32, warp = thread / 32;
  const bool overflowed = counters.candidate_count > batch->key_capacity;
  const int candidate_limit = overflowed ? 0 : min(counters.candidate_count, settings.max_candidates);

  Key high = 1ull << 63;
  int processed_count = 0, selected_count = 0;  // the same in every thread
  while (processed_count < candidate_limit && selected_count < settings.max_detections) {
    const int remaining_count = counters.candidate_count - processed_count;
    Key low = remaining_count > TILE ? radix_select(keys, counters.candidate_count, high) : 0;
    tile[thread] = 0;
    if (thread == 0) tile_size = 0;
    __syncthreads();
    for (int index = thread; index < counters.candidate_count; index += TILE) {
      Key key = keys[index];
      if (key >= low && key < high) tile[atomicAdd(&tile_size, 1)] = key;
    }
    __syncthreads();
    sort_tile(tile, tile_size);
    const int count = min(tile_size, candidate_limit - processed_count);

    bool is_survivor = thread < count;
    Box box = {};
    if (is_survivor) boxes[thread] = box = decode_box(head, tile[thread]);
    __syncthreads();
    unsigned suppressor_mask = 0;  // the earlier lanes of this warp whose boxes, if selected, suppress this one
    for (int other = 0; is_survivor && other < lane; ++other)
      suppressor_mask |= (unsigned)iou_exceeds(boxes[warp * 32 + other], box, settings.iou) << other;

    // The warps resolve their boxes in order. Meanwhile the later warps test theirs against `selected_boxes`.
    int tested_count = 0;
    for (int active_warp = 0; active_warp * 32 < count && selected_count < settings.max_detections; ++active_warp) {
      for (; warp >= active_warp && is_survivor && tested_count < selected_count; ++tested_count)
        is_survivor = !iou_exceeds(selected_boxes[tested_count], box, settings.iou);
      if (warp == active_warp) {
        unsigned survivors = __ballot_sync(ALL_LANES, is_survivor);
        for (int other = 1; other < 32; ++other)
          if (__shfl_sync(ALL_LANES, suppressor_mask, other) & survivors) survivors &= ~(1u << other);
        int position = selected_count + __popc(survivors & ((1u << lane) - 1));
        if ((survivors >> lane & 1) && position < settings.max_detections) selected_boxes[position] = box;
        if (lane == 0)
          selected_count_after_warp[active_warp] = min(selected_count + __popc(survivors), settings.max_detections);
      }
      __syncthreads();
      selected_count = selected_count_after_warp[active_warp];
    }
    processed_count += count;
    high = low;
  }

  const Transform transform = ((const Transform*)(batch + 1))[blockIdx.y];
  auto map_x = [&](float x) { return to_original(x, transform.left, transform.width, transform.resized_width); };
  auto map_y = [&](float y) { return to_original(y, transform.top, transform.height, transform.resized_height); };
  for (int index = thread; index < selected_count; index += TILE) {
    const Box box = selected_boxes[index];
    settings.xyxy[first_result + index] = {map_x(box.x1), map_y(box.y1), map_x(box.x2), map_y(box.y2)};
    settings.scores[first_result + index] = box.score;
    settings.class_ids[first_result + index] = box.class_id;
  }
  if (thread == 0) results[blockIdx.y] = {counters.candidate_count, counters.not_finite, selected_count};
}
