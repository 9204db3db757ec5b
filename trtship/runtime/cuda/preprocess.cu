// From images of any size to the network's input tensor. imaging/preprocessing.py is the NumPy counterpart.
//
// Thread layout: blockIdx.y is the image. The tap kernels have one thread for each column and each row of the input,
// and the letterbox and resample kernels one for each pixel, in the order of the tensor's memory. Those have a `_luma`
// variant for a single-channel network, so that the channel loops are unrolled.
//
// Invariants: no thread reads what another thread of its launch writes. Each image's pointer and size come from a table
// in device memory, so one CUDA graph serves any images. Blocks past `image_count` pad the batch, and write nothing.

typedef long long int64;

// These structs are mirrored in preprocessor.py.
struct Source {
  const unsigned char* pixels;                     // the first pixel's red channel, or blue for a BGR network
  int64 row_stride, pixel_stride, channel_stride;  // in bytes; a caller's array may be a strided view
  int64 first_tap, tap_stride;                     // `tap_stride` values for each column, then for each row
  int64 size[2], resized_size[2], offset[2];       // x, then y
};
struct SourceTable {  // followed by one Source for each image
  int* taps;
  int64 image_count;
};
struct InputTensor {
  void* data;
  const unsigned* lut;  // for each channel and byte, the bits of the normalized value in the tensor's type
  int width, height, is_half;
  int block;        // the space-to-depth block size, or 1
  int cell_stride;  // the channel count of a channels-last tensor, or 0 for a planar one
};

__device__ const Source& get_source(const SourceTable* table) { return ((const Source*)(table + 1))[blockIdx.y]; }

// Luma is Pillow's ITU-R BT.601 in 16-bit fixed point. Its weights sum to 1, so a single-channel source, whose
// `channel_stride` is 0, is unchanged.
template <int CHANNELS>
__device__ int load_byte(const Source& source, int y, int x, int channel) {
  const unsigned char* pixel = source.pixels + y * source.row_stride + x * source.pixel_stride;
  const int64 stride = source.channel_stride;
  if (CHANNELS == 3) return pixel[channel * stride];
  return (pixel[0] * 19595 + pixel[stride] * 38470 + pixel[2 * stride] * 7471 + 0x8000) >> 16;
}

struct Pixel {
  int x, y;
};

// Threads are ordered by cell, then by position within the cell, so that a warp writes contiguous memory.
__device__ Pixel locate_pixel(const InputTensor& tensor, int index) {
  int cell = index / (tensor.block * tensor.block), position = index % (tensor.block * tensor.block);
  int column_count = tensor.width / tensor.block;
  return {cell % column_count * tensor.block + position % tensor.block,
          cell / column_count * tensor.block + position / tensor.block};
}

__device__ void store_element(const InputTensor& tensor, size_t offset, unsigned bits) {
  if (tensor.is_half)
    ((unsigned short*)tensor.data)[offset] = bits;
  else
    ((unsigned*)tensor.data)[offset] = bits;
}

template <int CHANNELS>
__device__ void store_pixel(const InputTensor& tensor, int index, const int (&values)[CHANNELS]) {
  const size_t pixel_count = (size_t)tensor.width * tensor.height;
  const int cell_pixels = tensor.block * tensor.block, position = index % cell_pixels;
  size_t first = blockIdx.y * CHANNELS * pixel_count + index, step = pixel_count;
  if (tensor.cell_stride) {
    size_t cell = (blockIdx.y * pixel_count + index) / cell_pixels * tensor.cell_stride;
    first = cell + CHANNELS * position, step = 1;
    // Writing the padding channels too leaves no partial sector, which the L2 cache would have to read from DRAM.
    for (int channel = CHANNELS * cell_pixels + position; channel < tensor.cell_stride; channel += cell_pixels)
      store_element(tensor, cell + channel, 0);
  }
  for (int channel = 0; channel < CHANNELS; ++channel)
    store_element(tensor, first + channel * step, tensor.lut[channel * 256 + values[channel]]);
}

// The two pixels that OpenCV's bilinear resize blends, with 11-bit weights. `first` is -1 in the padding.
struct alignas(16) LinearTaps {
  int first, second, first_weight, second_weight;
};

// Tap positions need float64, which is slow on consumer GPUs, so they are computed per line and not per pixel.
// Lines are the input's `width` columns, followed by its `height` rows.
extern "C" __global__ void compute_letterbox_taps(const SourceTable* table, int width, int height) {
  int line = blockIdx.x * blockDim.x + threadIdx.x;
  if (line >= width + height || blockIdx.y >= table->image_count) return;
  const Source& source = get_source(table);
  int axis = line >= width, length = source.size[axis], resized_length = source.resized_size[axis];
  int position = line - axis * width - source.offset[axis];
  float centre = (float)((position + 0.5) * ((double)length / resized_length) - 0.5);
  int lower = (int)floorf(centre);
  float fraction = centre - lower;
  bool is_padding = position < 0 || position >= resized_length;
  ((LinearTaps*)(table->taps + source.first_tap))[line] = {
      is_padding ? -1 : max(lower, 0), min(lower + 1, length - 1), (int)rintf((1 - fraction) * 2048),
      (int)rintf(fraction * 2048)};
}

template <int CHANNELS>
__device__ void letterbox_pixel(const SourceTable* table, const InputTensor& tensor, int pad_value) {
  int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= tensor.width * tensor.height || blockIdx.y >= table->image_count) return;
  const Source source = get_source(table);
  const Pixel pixel = locate_pixel(tensor, index);
  const LinearTaps* taps = (const LinearTaps*)(table->taps + source.first_tap);
  const LinearTaps columns = taps[pixel.x], rows = taps[tensor.width + pixel.y];
  int values[CHANNELS];
  for (int& value : values) value = pad_value;
  if (columns.first >= 0 && rows.first >= 0) {
    for (int channel = 0; channel < CHANNELS; ++channel) {
      auto blend_row = [&](int row, int weight) {
        int sum = load_byte<CHANNELS>(source, row, columns.first, channel) * columns.first_weight +
                  load_byte<CHANNELS>(source, row, columns.second, channel) * columns.second_weight;
        return ((sum >> 4) * weight) >> 16;
      };
      values[channel] =
          (blend_row(rows.first, rows.first_weight) + blend_row(rows.second, rows.second_weight) + 2) >> 2;
    }
  }
  store_pixel(tensor, index, values);
}

extern "C" __global__ void letterbox_image(const SourceTable* table, InputTensor tensor, int pad_value) {
  letterbox_pixel<3>(table, tensor, pad_value);
}

extern "C" __global__ void letterbox_luma(const SourceTable* table, InputTensor tensor, int pad_value) {
  letterbox_pixel<1>(table, tensor, pad_value);
}

constexpr int WEIGHT_BITS = 22;  // Pillow's fixed point

// A triangle filter if `radius` is 1, and Keys' cubic with a = -0.5 if it is 2.
__device__ double evaluate_filter(double distance, int radius) {
  double x = fabs(distance);
  if (x >= radius) return 0;
  if (radius == 1) return 1 - x;
  return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : (((x - 5) * x + 8) * x - 4) * -0.5;
}

// For each line, writes the first source pixel, the tap count and the weights.
extern "C" __global__ void compute_resample_taps(const SourceTable* table, int width, int height, int radius) {
  int line = blockIdx.x * blockDim.x + threadIdx.x;
  if (line >= width + height || blockIdx.y >= table->image_count) return;
  const Source& source = get_source(table);
  int axis = line >= width, length = source.size[axis], input_length = axis ? height : width;
  // Pillow holds the source window in float32.
  auto locate_edge = [&](int edge) {
    return (float)((double)((edge - source.offset[axis]) * length) / source.resized_size[axis]);
  };
  double step = (double)(locate_edge(input_length) - locate_edge(0)) / input_length;
  double centre = locate_edge(0) + (line - axis * width + 0.5) * step;
  double filter_scale = fmax(step, 1.0), inverse_scale = 1 / filter_scale;  // antialiasing widens the filter
  int first = max((int)(centre - radius * filter_scale + 0.5), 0);
  int count = min((int)(centre + radius * filter_scale + 0.5), length) - first;
  auto compute_weight = [&](int tap) { return evaluate_filter((first + tap - centre + 0.5) * inverse_scale, radius); };

  double total = 0;
  for (int tap = 0; tap < count; ++tap) total += compute_weight(tap);
  int* taps = table->taps + source.first_tap + line * source.tap_stride;
  taps[0] = first;
  taps[1] = count;
  for (int tap = 0; tap < count; ++tap) taps[2 + tap] = (int)round(compute_weight(tap) / total * (1 << WEIGHT_BITS));
}

__device__ int round_to_byte(int sum) { return min(max((sum + (1 << (WEIGHT_BITS - 1))) >> WEIGHT_BITS, 0), 255); }

// Pillow resizes horizontally, rounds to bytes, then resizes vertically. Each thread computes the values of the first
// pass that it needs, which repeats some work but needs no intermediate image.
template <int CHANNELS>
__device__ void resample_pixel(const SourceTable* table, const InputTensor& tensor) {
  int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= tensor.width * tensor.height || blockIdx.y >= table->image_count) return;
  const Source source = get_source(table);
  const Pixel pixel = locate_pixel(tensor, index);
  const int* columns = table->taps + source.first_tap + pixel.x * source.tap_stride;
  const int* rows = table->taps + source.first_tap + (tensor.width + pixel.y) * source.tap_stride;
  int values[CHANNELS] = {};
  for (int row = 0; row < rows[1]; ++row) {
    int row_sums[CHANNELS] = {};
    for (int tap = 0; tap < columns[1]; ++tap)
      for (int channel = 0; channel < CHANNELS; ++channel)
        row_sums[channel] += load_byte<CHANNELS>(source, rows[0] + row, columns[0] + tap, channel) * columns[2 + tap];
    for (int channel = 0; channel < CHANNELS; ++channel)
      values[channel] += round_to_byte(row_sums[channel]) * rows[2 + row];
  }
  for (int channel = 0; channel < CHANNELS; ++channel) values[channel] = round_to_byte(values[channel]);
  store_pixel(tensor, index, values);
}

extern "C" __global__ void resample_image(const SourceTable* table, InputTensor tensor) {
  resample_pixel<3>(table, tensor);
}

extern "C" __global__ void resample_luma(const SourceTable* table, InputTensor tensor) {
  resample_pixel<1>(table, tensor);
}
