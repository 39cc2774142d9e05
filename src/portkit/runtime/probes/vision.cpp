// Opens a projector in libmtmd beside its model, and runs an image through it.
//
//     probe MODEL.gguf MMPROJ.gguf THREADS [FOLDER WIDTH HEIGHT [layers]]
//
// FOLDER/image holds the image's bytes, as RGB. libmtmd cuts it into tiles, and the first is run: its pixels as the
// graph gets them, its embeddings, and if asked each layer's output, go to files of float32 in FOLDER. Facts are
// printed as lines of `probe: NAME NUMBER...`.

#include "ggml-backend.h"
#include "llama-cpp.h"
#include "mtmd.h"

#include <cstdio>
#include <cstring>
#include <fstream>
#include <sstream>
#include <stdexcept>

static void save(const std::string & path, const void * data, size_t size) {
    if (!std::ofstream(path, std::ios::binary).write(static_cast<const char *>(data), size).flush()) {
        perror("failed to write");
        throw std::runtime_error("failed to write " + path);
    }
}

static void save(const std::string & path, const ggml_tensor * tensor) {
    std::vector<char> data(ggml_nbytes(tensor));
    ggml_backend_tensor_get(tensor, data.data(), 0, data.size());
    save(path, data.data(), data.size());
}

struct Watcher {
    std::string folder;
    bool        layers = false, has_pixels = false;

    static bool watch(ggml_tensor * node, bool ask, void * data) {
        Watcher & self  = *static_cast<Watcher *>(data);
        int       layer = 0, length = 0;
        if (!ask) {
            save(self.folder + node->name, node);
            return true;
        }
        for (const ggml_tensor * source : node->src) {
            if (source && !self.has_pixels && !strcmp(source->name, "inp_raw")) {
                save(self.folder + "pixels", source);
                fprintf(stderr, "probe: tile %d %d\n", (int) source->ne[0], (int) source->ne[1]);
                self.has_pixels = true;
            }
        }
        return self.layers && node->type == GGML_TYPE_F32 && ggml_is_contiguous(node) &&
               sscanf(node->name, "layer_out-%d%n", &layer, &length) == 1 && !node->name[length];
    }
};

static void see(mtmd_context * context, const std::string & folder, int width, int height, size_t row) {
    const std::string image = (std::stringstream() << std::ifstream(folder + "image", std::ios::binary).rdbuf()).str();
    if (image.size() != size_t(3) * width * height) {
        throw std::runtime_error("failed to read the image");
    }
    const mtmd::bitmap_ptr bitmap(mtmd_bitmap_init(width, height, reinterpret_cast<const unsigned char *>(image.data())));
    const mtmd::input_chunks_ptr chunks(mtmd_input_chunks_init());
    const mtmd_bitmap *          bitmaps[] = {bitmap.get()};
    const mtmd_input_text        text      = {mtmd_default_marker(), strlen(mtmd_default_marker()), false, true};
    if (mtmd_tokenize(context, chunks.get(), &text, bitmaps, 1)) {
        throw std::runtime_error("failed to prepare the image");
    }
    size_t total = 0;
    for (size_t i = 0; i < mtmd_input_chunks_size(chunks.get()); i++) {
        const mtmd_input_chunk * chunk = mtmd_input_chunks_get(chunks.get(), i);
        const size_t             count = mtmd_input_chunk_get_n_tokens(chunk);
        if (mtmd_input_chunk_get_type(chunk) != MTMD_INPUT_CHUNK_TYPE_IMAGE) {
            continue;
        }
        if (!total) {
            if (mtmd_encode_chunk(context, chunk)) {
                throw std::runtime_error("failed to compute the graph");
            }
            save(folder + "embeddings", mtmd_get_output_embd(context), count * row * sizeof(float));
            fprintf(stderr, "probe: embeddings %zu %zu\n", count, row);
        }
        total += count;
    }
    fprintf(stderr, "probe: tokens %zu\n", total);
}

int main(int argc, char ** argv) {
    if (argc != 4 && argc < 7) {
        fputs("usage: probe MODEL.gguf MMPROJ.gguf THREADS [FOLDER WIDTH HEIGHT [layers]]\n", stderr);
        return 2;
    }
    llama_backend_init();
    try {
        llama_model_params settings = llama_model_default_params();
        settings.no_alloc           = true;  // the projector needs only its vocabulary and its width
        settings.load_mode          = LLAMA_LOAD_MODE_NONE;
        const llama_model_ptr model(llama_model_load_from_file(argv[1], settings));
        if (!model) {
            throw std::runtime_error("failed to load the model");
        }
        Watcher             watcher{argc > 4 ? std::string(argv[4]) + "/" : "", argc > 7};
        mtmd_context_params params = mtmd_context_params_default();
        params.use_gpu = params.warmup = params.print_timings = false;
        params.n_threads         = std::stoi(argv[3]);
        params.flash_attn_type   = LLAMA_FLASH_ATTN_TYPE_DISABLED;  // it would round the keys to 16 bits
        params.cb_eval           = Watcher::watch;
        params.cb_eval_user_data = &watcher;
        fputs("probe: opening\n", stderr);
        const mtmd::context_ptr context(mtmd_init_from_file(argv[2], model.get(), params));
        if (!context) {
            throw std::runtime_error("failed to load the projector");
        }
        fputs("probe: loaded\n", stderr);
        if (argc > 4 && mtmd_support_vision(context.get())) {
            see(context.get(), watcher.folder, std::stoi(argv[5]), std::stoi(argv[6]), llama_model_n_embd_inp(model.get()));
        }
    } catch (const std::exception & error) {
        fprintf(stderr, "error: %s\n", error.what());
        return 1;
    }
}
