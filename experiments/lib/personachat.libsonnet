// Persona-Chat, ConvAI2 release: Zhang et al. (2018), Dinan et al. (2019). CC BY 4.0.
// Despite its file name, `train` (XPersona's JSON form) is not the validation set.
local github = import 'github.libsonnet';
local xpersona = github('HLTCHKUST/Xpersona', '1da049a1bbf3b01548f98cc23ba75ef871416e50');
local personagpt = github('illidanlab/personaGPT', '9aab199d09ba2c2ba61fc42a210d023044aa61f6');

{
  train: xpersona(
    'dataset/En_persona_valid.json',
    'personachat/En_persona_valid.json',
    '08ed3d41c5b0681c2d125a5312b43d926a8a5aa1d10a5df655d17f4c56dab635',
  ),
  valid: personagpt(
    'data/valid_both_original_no_cands.txt',
    'personachat/valid_both_original_no_cands.txt',
    '51a08faeb174c37c2695f22780bb1b6f12a56865cd0bd98b06dd0c6e95adb956',
  ),
}
