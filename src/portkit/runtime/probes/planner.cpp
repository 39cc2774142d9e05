// llama-quantize without the weights. Its own main() reads the flags and the importance matrix, and then calls
// portkit_plan in place of the quantizer. llama.cpp's own functions choose each tensor's type.
//
// The input is a folder with the header of each lossless shard, named 0, 1 and so on. The output folder gets the headers
// of the quantized shards, named alike, and NAME.importance for each tensor that the matrix has values for.
#include "llama-quant.cpp"  // those functions are static

#include "common.h"
#include "log.h"

#include <cstdarg>
#include <filesystem>

namespace fs = std::filesystem;

// All that llama-quantize takes from libllama-common, which is slow to compile.
int          common_log_get_verbosity_thold() { return LOG_DEFAULT_LLAMA; }
common_log * common_log_main() { return nullptr; }
void         llama_print_build_info(const char *, FILE *) {}
bool         string_parse_kv_override(const char *, std::vector<llama_model_kv_override> &) { return false; }

void common_log_add(common_log *, ggml_log_level, const char * pattern, ...) {
    va_list values;
    va_start(values, pattern);
    vfprintf(stderr, pattern, values);
    va_end(values);
}

struct Entry {
    ggml_tensor * tensor;
    size_t        shard;
};

static void write_file(const fs::path & path, const void * data, size_t size) {
    std::ofstream file(path, std::ios::binary);
    file.exceptions(std::ofstream::failbit | std::ofstream::badbit);
    file.write(static_cast<const char *>(data), size);
    file.close();
}

// The loader insists that a file holds its tensors. So it opens one with a value for each, and then gets their real sizes.
static std::unique_ptr<llama_model> load_settings(const gguf_context * metadata, const std::vector<Entry> & entries,
                                                  const fs::path & path, const llama_model_quantize_params * params) {
    gguf_context_ptr stand_in(gguf_init_empty());
    ggml_context_ptr values(ggml_init({(entries.size() + 1) * (ggml_tensor_overhead() + GGML_MEM_ALIGN), nullptr, false}));
    gguf_set_kv(stand_in.get(), metadata);
    for (const Entry & entry : entries) {
        gguf_add_tensor(stand_in.get(), ggml_set_name(ggml_new_tensor_1d(values.get(), GGML_TYPE_F32, 1), entry.tensor->name));
    }
    if (!gguf_write_to_file(stand_in.get(), path.string().c_str(), false)) {
        throw std::runtime_error("failed to write " + path.string());
    }
    std::vector<std::string> splits;
    llama_model_loader loader(nullptr, nullptr, nullptr, path.string(), splits, nullptr, LLAMA_LOAD_MODE_NONE, false, true,
                              true, params->kv_overrides, nullptr);
    for (const Entry & entry : entries) {
        *loader.weights_map.at(entry.tensor->name).tensor = *entry.tensor;
    }
    std::unique_ptr<llama_model> model(llama_model_create(loader, llama_model_default_params()));
    dynamic_cast<llama_model_base &>(*model).load_hparams(loader);
    return model;
}

static void write_importance(const ggml_tensor * tensor, bool needed, const llama_model_imatrix_data * data, const fs::path & folder) {
    const std::string name = tensor->name;
    const size_t      size = ggml_nelements(tensor) / tensor->ne[1];
    while (data && data->name && data->name != name) {
        data++;
    }
    const bool found = data && data->name;
    if (found && data->size == size) {
        if (!std::all_of(data->data, data->data + size, [](float value) { return std::isfinite(value); })) {
            throw std::runtime_error("the importance matrix has a value for " + name + " that is not finite");
        }
        write_file(folder / (name + ".importance"), data->data, size * sizeof(float));
    } else if (found && !tensor_name_match_token_embd(tensor->name)) {
        throw std::runtime_error(format("the importance matrix has %zu values for %s, which needs %zu", data->size, tensor->name, size));
    } else if (needed) {
        throw std::runtime_error("this type needs an importance matrix for " + name);
    }
}

static void plan(const fs::path & from, const fs::path & to, const llama_model_quantize_params * params) {
    std::vector<gguf_context_ptr> shards;
    std::vector<ggml_context_ptr> owners;
    std::vector<Entry>            entries;
    for (fs::path path; fs::exists(path = from / std::to_string(shards.size()));) {
        ggml_context *   owner = nullptr;
        gguf_context_ptr header(gguf_init_from_file(path.string().c_str(), {true, &owner}));
        if (!header) {
            throw std::runtime_error("failed to read a header");
        }
        owners.emplace_back(owner);
        for (ggml_tensor * each = ggml_get_first_tensor(owner); each; each = ggml_get_next_tensor(owner, each)) {
            entries.push_back({each, shards.size()});
        }
        gguf_set_kv(shards.emplace_back(gguf_init_empty()).get(), header.get());
    }
    for (auto & shard : shards) {
        for (const char * split : {"split.no", "split.count", "split.tensors.count"}) {
            gguf_remove_key(shard.get(), split);
        }
    }
    gguf_context * first = shards.at(0).get();
    const auto     model = load_settings(first, entries, to / "stand-in", params);

    gguf_set_val_u32(first, "general.quantization_version", GGML_QNT_VERSION);
    gguf_set_val_u32(first, "general.file_type", params->ftype);
    for (const auto * added = params->kv_overrides; added && added->key[0]; added++) {  // about the importance matrix
        added->tag == LLAMA_KV_OVERRIDE_TYPE_STR ? gguf_set_val_str(first, added->key, added->val_str)
                                                 : gguf_set_val_u32(first, added->key, added->val_i64);
    }
    for (size_t i = 0; shards.size() > 1 && i < shards.size(); i++) {
        gguf_set_val_u16(shards[i].get(), "split.no", i);
        gguf_set_val_u16(shards[i].get(), "split.count", shards.size());
        gguf_set_val_i32(shards[i].get(), "split.tensors.count", entries.size());
    }

    if (shards.size() == 1) {  // a split model keeps its order, and some types go by a tensor's place in it
        std::sort(entries.begin(), entries.end(), [](const Entry & a, const Entry & b) {
            return llama_model_loader::weight_name_comparer()(a.tensor->name, b.tensor->name);
        });
    }
    quantize_state_impl          state(*model, params);
    std::vector<tensor_metadata> facts(entries.size());
    for (size_t i = 0; i < entries.size(); i++) {
        facts[i].name = entries[i].tensor->name;
    }
    state.has_imatrix = params->imatrix != nullptr;
    init_quantize_state_counters(state, facts);
    for (size_t i = 0; i < entries.size(); i++) {
        const auto [tensor, shard] = entries[i];
        const ggml_type type = llama_tensor_get_type(state, params, tensor, llama_ftype_get_default_type(params->ftype), facts[i]);
        if (tensor->ne[0] % ggml_blck_size(type)) {
            throw std::runtime_error(format("the rows of %s don't fill the blocks of %s", tensor->name, ggml_type_name(type)));
        }
        if (type != tensor->type) {
            write_importance(tensor, tensor_requires_imatrix(tensor->name, type, params->ftype), params->imatrix, to);
        }
        gguf_add_tensor(shards[shard].get(), tensor);
        gguf_set_tensor_type(shards[shard].get(), tensor->name, type);
    }
    for (size_t i = 0; i < shards.size(); i++) {
        std::vector<char> header(gguf_get_meta_size(shards[i].get()));
        gguf_get_meta_data(shards[i].get(), header.data());
        write_file(to / std::to_string(i), header.data(), header.size());
    }
}

extern "C" uint32_t portkit_plan(const char * from, const char * to, const llama_model_quantize_params * params) {
    try {
        plan(from, to, params);
    } catch (const std::exception & error) {
        fprintf(stderr, "\nfailed to quantize: %s\n", error.what());
        exit(1);
    }
    return 0;
}

int llama_quantize(int argc, char ** argv);

int main(int argc, char ** argv) {
    return llama_quantize(argc, argv);
}
